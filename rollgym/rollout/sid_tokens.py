"""Adds a catalogue's semantic IDs to a tokenizer and its model."""

from os import PathLike
from pathlib import Path
from typing import Any

from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import ONEREC, ONEREC_CODES
from rollgym.policies.markers import add_markers


def add_sid_tokens(tokenizer: Any, catalog: str | PathLike[str] | None = None, model: Any = None) -> int:
    """Add a catalogue's tokens, or else OpenOneRec's, to a transformers tokenizer. Returns how many are new.

    A `model` gets embeddings for them, which need training.
    """
    if catalog is None:
        markers = [ONEREC.token(level, n) for level in range(ONEREC.levels) for n in range(ONEREC_CODES)]
        return add_markers(tokenizer, [*markers, *ONEREC.delimiters], model)
    items = Catalog.read(Path(catalog))
    return add_markers(tokenizer, [*items.choices.markers, *items.spelling.delimiters], model)
