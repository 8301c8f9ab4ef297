"""The conversation as exact token ids, and the ways to draw a turn."""
