"""A tool is a function. Its name, docstring and signature are what the model is told."""

from rollgym import tool


@tool
def count_letter(word: str, letter: str) -> int:
    """How often a letter stands in a word."""
    return word.count(letter)


if __name__ == "__main__":
    print(count_letter.name, count_letter.schema, count_letter("strawberry", "r"))
