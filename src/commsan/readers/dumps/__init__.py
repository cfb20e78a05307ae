"""Reads Flight Recorder dumps, of every schema since torch 2.3."""
