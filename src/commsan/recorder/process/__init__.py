"""Records how the process ends: exits, uncaught exceptions and fatal signals."""
