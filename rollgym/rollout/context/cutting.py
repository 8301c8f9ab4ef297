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
    pause: str | None,
) -> tuple[list[int], Written | None]:
    """The new ids up to a stop tag or `pause`, and the turn's text, which is None after an abort."""
    ids = generation.ids[:cap]
    whole = begun + ids
    uncut = len(ids) == len(generation.ids)
    stop = find_stop(tokenizer, whole, stops)
    step = find_stop(tokenizer, ids, [pause]) if pause else None
    if step and (stop is None or len(begun) + step.kept < stop.kept):
        return ids[: step.kept], ("", "step")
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
