"""Grades a finished run again, with no model."""
