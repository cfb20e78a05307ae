"""Sends what the job asks of CUDA to the CPU. Each module is a table of replacements."""
