"""Containers: the interface, its engines, and a shell that runs in one."""
