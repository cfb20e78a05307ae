"""Puts a log back as the job wrote it, after a terminal, a filter or a log service changed it."""
