"""What NCCL and torch's backends do, with no torch, no I/O and no clock of its own."""
