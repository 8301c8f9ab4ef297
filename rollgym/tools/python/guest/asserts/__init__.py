"""Runs assert tests in one process and the solution in another, so that the solution cannot see them."""
