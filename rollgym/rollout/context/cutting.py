"""Decides how much of a generation to keep, and what the turn then says."""

from typing import NamedTuple

from rollgym.core.thoughts import ANSWER_END
from rollgym.envs.episode.session import NextTurn
from rollgym.formats.chat_format import ChatFormat
from rollgym.policies.policy import Generation
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.segments import SegmentEnd


class Cut(NamedTuple):
    ids: list[int]
    finish: SegmentEnd
    #: The whole turn, as the environment gets it. Empty while the turn is unfinished.
    text: str
    #: How many answer tags of the turn so far are no stops, since they stand in a thought.
    quoted_answers: int = 0


def cut(
    chat: ChatFormat,
    generation: Generation,
    begun: list[int],
    cap: int,
    wanted: NextTurn,
    step_end: int | None,
) -> Cut:
    """The new ids up to a stop tag, the end of the turn or `step_end`, and the turn's text.

    `begun` holds the turn's ids from before an abort or a pause.
    """
    tokenizer, stops = chat.tokenizer, wanted.turn.stop
    ids = generation.ids[:cap]
    if not chat.end_ids.isdisjoint(ids):
        ids = ids[: next(at for at, token in enumerate(ids) if token in chat.end_ids) + 1]
    whole = begun + ids
    uncut = len(ids) == len(generation.ids)
    quoted = 0
    if chat.markers.own and ANSWER_END in stops and not wanted.answers_in_thought:
        quoted = chat.markers.quoted_answers(tokenizer.decode(whole), wanted.thinking)
    stop = find_stop(tokenizer, whole, stops, quoted)
    # Some servers report "length" for an end-of-turn token that is the last one allowed.
    ended = bool(ids) and (ids[-1] == tokenizer.eos_id or ids[-1] in chat.end_ids)

    if step_end is not None and step_end <= len(ids) and (stop is None or len(begun) + step_end < stop.kept):
        return Cut(ids[:step_end], "step", "", quoted)
    if stop:
        return Cut(ids[: stop.kept - len(begun)], "tag", stop.text, quoted)
    if ended or (ids and uncut and generation.finish == "eos"):
        return Cut(ids, "eos", tokenizer.decode(whole[:-1]), quoted)
    if uncut and generation.finish == "stop":
        if quoted and _is_at_answer(tokenizer, whole):
            return Cut(ids, "step", "", quoted)
        words = whole[:-1] if tokenizer.is_control(ids[-1]) else whole
        return Cut(ids, "eos", tokenizer.decode(words), quoted)
    if generation.finish != "abort" or len(ids) == cap:
        return Cut(ids, "length", tokenizer.decode(whole), quoted)
    return Cut(ids, "abort", "", quoted)


def _is_at_answer(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Whether a server stopped for an answer tag. Some notice one a few tokens late."""
    if tokenizer.is_control(ids[-1]):
        return tokenizer.decode(ids[-1:]) == ANSWER_END
    return ANSWER_END in tokenizer.decode(ids[-2 * len(ANSWER_END) :])
