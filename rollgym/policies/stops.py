"""Finds the token that completes a stop tag."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from rollgym.core.text import stop_end
from rollgym.policies.tokenizer import Tokenizer


class Stop(NamedTuple):
    #: How many ids to keep. The last may run past the tag.
    kept: int
    #: The text up to the end of the tag.
    text: str


def find_stop(
    tokenizer: Tokenizer, ids: Sequence[int], stops: Sequence[str], quoted_answers: int = 0
) -> Stop | None:
    """Works on decoded text, so it does not matter how the tag was spelled in tokens."""

    def holds_tag(count: int) -> bool:
        return stop_end(tokenizer.decode(ids[:count]), stops, quoted_answers) is not None

    text = tokenizer.decode(ids) if stops else ""
    end = stop_end(text, stops, quoted_answers)
    if end is None:
        return None
    # Usually the server has stopped at the right token already.
    kept = bisect_left(range(len(ids)), True, key=holds_tag) if holds_tag(len(ids) - 1) else len(ids)
    return Stop(kept, text[:end])
