"""Drains the ring buffers that this node's ranks write, and keeps a bounded part of them."""
