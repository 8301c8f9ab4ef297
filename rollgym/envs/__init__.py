"""Environments. They know text and no tokens."""
