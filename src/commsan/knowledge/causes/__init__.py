"""The manual page of every cause."""
