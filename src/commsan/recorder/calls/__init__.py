"""Intercepts the job's communication calls, and the waits on their handles."""
