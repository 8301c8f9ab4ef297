"""Checks that a tokenizer has the tokens an environment needs, and adds those of a catalogue."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rollgym.core.choices import Choices, Trie
from rollgym.errors import InputError
from rollgym.policies.markers import add_markers
from rollgym.policies.tokenizer import Tokenizer


def marker_ids(tokenizer: Tokenizer, markers: Sequence[str]) -> list[int]:
    ids = [tokenizer.single_id(marker) for marker in markers]
    if missing := [marker for marker, token in zip(markers, ids, strict=True) if token is None]:
        raise InputError(
            f"the tokenizer {tokenizer.name!r} has no single token for {', '.join(missing[:3])}"
            f"{f' and {len(missing) - 3} more' * (len(missing) > 3)}. To add semantic IDs to a model, run "
            "`rollgym add-sids MODEL --catalog FILE --out DIR`, or call rollgym.add_sid_tokens."
        )
    found = [token for token in ids if token is not None]
    if (decoded := tokenizer.decode(found[:2])) != (joined := "".join(markers[:2])):
        raise InputError(f"the tokenizer {tokenizer.name!r} decodes {joined!r} as {decoded!r}")
    return found


def compile_choices(tokenizer: Tokenizer, choices: Mapping[str, Choices]) -> dict[str, Trie]:
    return {
        name: Trie(np.array(marker_ids(tokenizer, markers), np.int32)[table])
        for name, (markers, table) in choices.items()
    }


def add_sid_tokens(tokenizer: Any, catalog: str | PathLike[str] | None = None, model: Any = None) -> int:
    """Add a catalogue's tokens, or else OpenOneRec's, to a transformers tokenizer. Returns how many are new.

    A `model` gets embeddings for them, which need training.
    """
    from rollgym.envs.recsys.catalog import Catalog
    from rollgym.envs.recsys.sids import ONEREC, ONEREC_CODES

    if catalog is None:
        markers = [ONEREC.token(level, n) for level in range(ONEREC.levels) for n in range(ONEREC_CODES)]
        return add_markers(tokenizer, [*markers, *ONEREC.delimiters], model)
    items = Catalog.read(Path(catalog))
    return add_markers(tokenizer, [*items.choices.markers, *items.spelling.delimiters], model)
