"""What each framework demands of a job's sizes and options before it will start."""
