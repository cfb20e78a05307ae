"""Process groups: their members and backends, their creation and their NCCL communicators."""
