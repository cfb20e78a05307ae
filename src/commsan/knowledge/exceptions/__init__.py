"""What to do about the Python exceptions that commonly end a job."""
