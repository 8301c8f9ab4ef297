"""Runs a long program, such as a coding agent, on this machine or in a container."""
