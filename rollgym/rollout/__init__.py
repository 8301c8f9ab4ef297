"""Where environments meet policies: the only layer that knows both text and tokens."""
