"""What sets the analysis of a dry run apart: its time means nothing, and we may end it."""
