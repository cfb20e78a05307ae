"""The catalogue of log messages, and what each means."""
