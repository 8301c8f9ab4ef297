"""Outcome and process reward models, each with its own input format."""
