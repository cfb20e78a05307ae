"""Adds to the recording what the verdict needs to tell the dry run's faults from the job's."""
