"""Checks a trainer's rollgym settings, rows and services before a GPU is taken."""
