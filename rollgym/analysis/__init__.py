"""Answers questions about runs, rewards and environments."""
