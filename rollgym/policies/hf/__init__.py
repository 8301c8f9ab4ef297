"""Generation in this process, with transformers."""
