"""Spreads episodes over a Ray cluster."""
