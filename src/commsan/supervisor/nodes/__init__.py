"""How the supervisors of one run find each other, share their states and pick a leader."""
