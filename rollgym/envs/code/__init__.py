"""Programming problems, graded by running their tests in the sandbox."""
