"""The user's command as a child process: its start, its output and its signals."""
