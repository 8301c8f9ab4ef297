"""Runs untrusted Python, confined."""
