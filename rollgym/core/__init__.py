"""Records and text that every layer shares. Nothing here does I/O."""
