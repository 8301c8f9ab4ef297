"""Agents that already exist, and that call their model over HTTP."""
