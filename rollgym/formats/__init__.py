"""How a model spells a turn and a tool call."""
