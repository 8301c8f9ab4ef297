"""Writes a run's episodes as a data set."""
