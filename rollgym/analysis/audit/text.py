"""The checks of a sequence that need no model."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from rollgym.core.choices import Trie
from rollgym.core.text import shared_start
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.columns import Problem
from rollgym.rollout.segments import MID_TURN, EpisodeSequence, PolicySegment

# Rounding can put a certain token's log-prob just above zero.
_HIGHEST_LOGPROB = 1e-5


def is_logprob(value: float) -> bool:
    """Whether a token that was sampled can have this log-prob."""
    return -math.inf < value <= _HIGHEST_LOGPROB


def check_logprob_values(sequence: EpisodeSequence) -> Iterator[Problem]:
    """Each sampled token has a log-prob that a sampled token can have."""
    for turn in (segment for segment in sequence.segments if segment.origin == "policy"):
        for position, logprob in enumerate(turn.logprobs, turn.start):
            if not is_logprob(logprob):
                yield Problem(position, f"the log-prob is {logprob}")


def check_choices(sequence: EpisodeSequence, tries: Mapping[str, Trie]) -> Iterator[Problem]:
    """Each constrained turn spells one of its choices."""
    for turn in (segment for segment in sequence.segments if segment.origin == "policy"):
        if trie := tries.get(turn.choices or ""):
            for at, token in enumerate(turn.ids):
                if token not in trie.following(turn.ids[:at]):
                    yield Problem(turn.start + at, f"id {token} is not among the turn's choices")


def check_text(sequence: EpisodeSequence, tokenizer: Tokenizer) -> Iterator[Problem]:
    """Each segment's ids spell its recorded text."""
    for segment in sequence.segments:
        ids = list(segment.ids)
        if tokenizer.decode(ids) != segment.text:
            at = min(_first_difference(tokenizer, ids, segment.text), len(ids) - 1)
            found = tokenizer.decode(ids[at : at + 4])
            yield Problem(segment.start + at, f"the ids spell {found!r}, which is not the recorded text")


def check_stops(sequence: EpisodeSequence, tokenizer: Tokenizer) -> Iterator[Problem]:
    """Each turn ends exactly at its first stop tag."""
    for segment, after_tag in find_stop_tags(sequence, tokenizer):
        if after_tag is None:
            if segment.finish == "tag":
                yield Problem(segment.end - 1, "the turn is said to end at a stop tag, but holds none")
        elif after_tag < segment.end:
            yield Problem(after_tag, "a sampled token follows the stop tag")


def find_stop_tags(
    sequence: EpisodeSequence, tokenizer: Tokenizer
) -> Iterator[tuple[PolicySegment, int | None]]:
    """Each sampled segment, with the position after its turn's first stop tag if it has one."""
    turn: list[int] = []
    for segment in sequence.segments:
        if segment.origin == "policy":
            turn += segment.ids
            stop = find_stop(tokenizer, turn, segment.stop, segment.quoted_answers)
            yield segment, (segment.end - len(turn) + stop.kept if stop else None)
        if segment.origin == "env" or segment.finish not in MID_TURN:
            turn = []


def check_retokenising(sequence: EpisodeSequence, tokenizer: Tokenizer) -> Iterator[Problem]:
    """The last turn's context gives the same ids when it is decoded and encoded again."""
    turns = [segment for segment in sequence.segments if segment.origin == "policy"]
    if len(turns) < 2:
        return
    length = turns[-1].start
    stored = sequence.prompt_ids + sequence.response_ids[:length]
    again = tokenizer.encode_prompt(tokenizer.decode(stored))
    # From the end, since a tokenizer may treat the very start of a text specially.
    if again[-length:] == stored[-length:]:
        return
    at = min(shared_start(stored, again), len(stored) - 1)
    before = [tokenizer.decode([token]) for token in stored[at : at + 3]]
    after = [tokenizer.decode([token]) for token in again[at : at + 3]]
    yield Problem(at - len(sequence.prompt_ids), f"{before} would become {after}")


def _first_difference(tokenizer: Tokenizer, ids: list[int], text: str) -> int:
    def differs(at: int) -> bool:
        return not text.startswith(tokenizer.decode(ids[: at + 1]).rstrip("\ufffd"))

    return bisect_left(range(len(ids)), True, key=differs)
