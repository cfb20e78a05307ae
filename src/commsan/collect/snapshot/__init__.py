"""Collects evidence from a living job, from outside. Nothing here signals or pauses a process."""
