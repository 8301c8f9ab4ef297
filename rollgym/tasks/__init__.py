"""Tasks, and reading them from users' files."""
