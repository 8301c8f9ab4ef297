"""Chat APIs in the form of OpenAI's, which take messages and give text."""
