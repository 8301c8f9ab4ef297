"""Measures what picking the best of N samples earns."""
