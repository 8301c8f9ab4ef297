"""Recommendation by semantic ID (SID): an item is a short sequence of code tokens."""
