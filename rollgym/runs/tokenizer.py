"""Finds the tokenizer that a run used."""

from pathlib import Path

from rollgym.errors import InputError
from rollgym.policies.tokenizer import Tokenizer
from rollgym.runs.description import read_description


class NoTokenizer(InputError):
    """The run's tokenizer is not to be had here. Its ids can still be read, but not as text."""


def load_run_tokenizer(folder: Path, given: str | None = None, *, fallback: str | None = None) -> Tokenizer:
    """Load the `given` tokenizer, or else the one that the run names, or else `fallback`.

    It must have the run's fingerprint. A wrong `given` one is a plain `InputError`, never a `NoTokenizer`.
    """
    stored = read_description(folder)
    fingerprint = stored.fingerprints.get("tokenizer")
    if given:
        return _load_matching(given, fingerprint)
    why = "the run names no tokenizer"
    for name in filter(None, (stored.tokenizer, fallback)):
        try:
            return _load_matching(name, fingerprint)
        except InputError as error:
            why = str(error)
    raise NoTokenizer(why)


def _load_matching(name: str, fingerprint: str | None) -> Tokenizer:
    tokenizer = Tokenizer.load(name)
    if fingerprint not in (None, tokenizer.fingerprint):
        raise InputError(f"the tokenizer {name!r} is not the one that the run used")
    return tokenizer
