"""Checks rewards and environments for faults that would otherwise stay silent."""
