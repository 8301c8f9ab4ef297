"""Spends more sampling on a task: votes among episodes, and beam search over steps."""
