"""Corpora, their indexes, and the server and client that search them."""
