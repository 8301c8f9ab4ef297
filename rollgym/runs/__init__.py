"""The run folder: its settings, and writing, resuming, reading and exporting it."""
