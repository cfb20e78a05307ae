"""`--check-training`: hashes the weights that ranks must share, and the batches they must not."""
