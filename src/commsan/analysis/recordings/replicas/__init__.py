"""What `--check-training` shows: copies that differ, and batches that do not."""
