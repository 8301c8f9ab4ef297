"""Checks that a tokenizer has the tokens an environment needs."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollgym.core.choices import Choices, Trie
from rollgym.errors import InputError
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
