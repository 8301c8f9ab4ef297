"""Tools that environments offer to a model. They know text and no tokens."""
