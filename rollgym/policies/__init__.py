"""Policies. They know tokens and no environments."""
