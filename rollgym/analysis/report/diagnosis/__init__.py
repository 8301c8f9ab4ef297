"""Looks for the ways in which training is known to go wrong, and says so in plain words."""
