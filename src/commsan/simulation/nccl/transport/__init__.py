"""The device process, which runs the model for all ranks, and each rank's connection to it."""
