"""Recomputes the log-probs of sampled tokens, and decides what a difference means."""
