"""Passage retrieval: local indexes, and a client for Search-R1's /retrieve protocol."""
