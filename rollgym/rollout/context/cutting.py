"""Decides how much of a generation to keep, and what the turn then says."""

from collections.abc import Sequence
from typing import Literal

from rollgym.core.records import Finish
from rollgym.policies.policy import Generation
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer

Written = tuple[str, Finish | Literal["step"]]


def cut(
    tokenizer: Tokenizer,
    generation: Generation,
    begun: list[int],
    cap: int,
    stops: Sequence[str],
    step_end: int | None,
) -> tuple[list[int], Written | None]:
    """The new ids up to a stop tag or to `step_end`, and the turn's text, which is None after an abort.

    `begun` holds the turn's ids from before an abort or a pause.
    """
    ids = generation.ids[:cap]
    whole = begun + ids
    uncut = len(ids) == len(generation.ids)
    stop = find_stop(tokenizer, whole, stops)
    if step_end is not None and (stop is None or len(begun) + step_end < stop.kept):
        return ids[:step_end], ("", "step")
    if stop:
        return ids[: stop.kept - len(begun)], (stop.text, "tag")
    # Some servers report "length" for an end-of-turn token that is the last one allowed.
    if ids and (ids[-1] == tokenizer.eos_id or (uncut and generation.finish == "eos")):
        return ids, (tokenizer.decode(whole[:-1]), "eos")
    if uncut and generation.finish == "stop":
        return ids, (tokenizer.decode(whole[: -1 if tokenizer.is_control(ids[-1]) else None]), "eos")
    if generation.finish != "abort" or len(ids) == cap:
        return ids, (tokenizer.decode(whole), "length")
    return ids, None
