"""Faults in one rank's own calls, some of which only the source can confirm."""
