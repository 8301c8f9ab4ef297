"""The `terminal` environment, which plays task folders in Harbor's format."""
