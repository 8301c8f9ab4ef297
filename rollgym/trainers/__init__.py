"""Thin adapters from slime, verl and TRL to the one engine. Each imports without its trainer."""
