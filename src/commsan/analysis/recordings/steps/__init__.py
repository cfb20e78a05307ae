"""What the ranks' training loops show: skipped steps, short shards and unreduced gradients."""
