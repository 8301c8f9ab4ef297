"""What the engine does about errors, hangs, aborts and lasting outages."""
