"""Word problems and competition maths, with one final answer."""
