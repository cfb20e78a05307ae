"""Reads snapshots, NCCL's RAS reports, and stacks from py-spy or faulthandler."""
