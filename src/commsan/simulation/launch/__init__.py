"""Starts all the nodes' ranks on this machine, in torchrun's place.

The `launcher` starts the job's command once or twice as a `template`, which does the job's imports
and then forks its share of the ranks, so that they share the time and the memory that those took.
"""
