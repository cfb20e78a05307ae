"""Turns paths into sources: files, folders, pipes and archives."""
