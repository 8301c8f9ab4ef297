"""How a model spells a turn, a thought and a tool call."""
