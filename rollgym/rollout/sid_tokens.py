"""Adds a catalogue's semantic IDs to a tokenizer and its model, one token for each marker."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import ONEREC, ONEREC_CODES


def add_sid_tokens(tokenizer: Any, catalog: str | PathLike[str] | None = None, model: Any = None) -> int:
    """Add a token for each semantic ID code to a transformers tokenizer, and return how many are new.

    The codes are those of the `catalog` file, or else OpenOneRec's 3 levels of 8,192. A `model` gets
    embeddings for them, which need training.
    """
    if catalog is None:
        markers = [ONEREC.token(level, n) for level in range(ONEREC.levels) for n in range(ONEREC_CODES)]
        return add_markers(tokenizer, [*markers, *ONEREC.delimiters], model)
    items = Catalog.read(Path(catalog))
    return add_markers(tokenizer, [*items.choices.markers, *items.sid_format.delimiters], model)


def add_markers(tokenizer: Any, markers: Iterable[str], model: Any = None) -> int:
    """Changes both in place, and returns how many tokens are new."""
    known = tokenizer.get_added_vocab()
    # Not special, so that they survive a trainer's decode(skip_special_tokens=True).
    wanted = [AddedToken(text, normalized=False) for text in dict.fromkeys(markers) if text not in known]
    added: int = tokenizer.add_tokens(wanted)
    if model is not None and model.get_input_embeddings().num_embeddings < len(tokenizer):
        model.resize_token_embeddings(len(tokenizer))
    return added
