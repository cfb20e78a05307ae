"""Gathers evidence from a live machine: active tests of the fabric, and snapshots of a job."""
