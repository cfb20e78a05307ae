"""The supervisor's extra work in a dry run. `run` never loads it."""
