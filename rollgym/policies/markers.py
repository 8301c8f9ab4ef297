"""Gives a tokenizer and its model one token for each of some markers."""

from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken


def add_markers(tokenizer: Any, markers: Iterable[str], model: Any = None) -> int:
    """Changes both in place, and returns how many tokens are new."""
    known = tokenizer.get_added_vocab()
    # Not special, so that they survive a trainer's decode(skip_special_tokens=True).
    wanted = [AddedToken(text, normalized=False) for text in dict.fromkeys(markers) if text not in known]
    added: int = tokenizer.add_tokens(wanted)
    if model is not None and model.get_input_embeddings().num_embeddings < len(tokenizer):
        model.resize_token_embeddings(len(tokenizer))
    return added
