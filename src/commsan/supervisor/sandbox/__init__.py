"""Keeps a dry run from changing files or reaching a network.

`box` is the supervisor's side. It starts `keeper`, which makes the namespaces and cleans up after
them, and puts `entry` before the job's command. Those two load only the standard library.
"""
