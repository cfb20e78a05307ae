"""What the workers run. Only they import these modules, and with them torch."""
