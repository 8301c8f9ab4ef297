"""The built-in `gymnasium`, which lets a model play any registered game that can be put in words."""
