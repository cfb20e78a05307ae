"""Libraries that communicate without torch.distributed, and an adapter for each."""
