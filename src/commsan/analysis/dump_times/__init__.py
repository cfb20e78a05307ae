"""Slowness from the timings in Flight Recorder dumps."""
