"""The checks of a sequence that need its tokenizer."""

from bisect import bisect_left
from collections.abc import Iterator

from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import SegmentRecord, SequenceRecord
from rollgym.rollout.segments import MID_TURN
from rollgym.runs.structure import Problem


def check_text(sequence: SequenceRecord, tokenizer: Tokenizer) -> Iterator[Problem]:
    """Each segment's ids spell its recorded text."""
    for segment in sequence.segments:
        ids = sequence.response_ids[segment.start : segment.end]
        if tokenizer.decode(ids) != segment.text:
            at = min(_first_difference(tokenizer, ids, segment.text), len(ids) - 1)
            found = tokenizer.decode(ids[at : at + 4])
            yield Problem(segment.start + at, f"the ids spell {found!r}, which is not the recorded text")


def check_stops(sequence: SequenceRecord, tokenizer: Tokenizer) -> Iterator[Problem]:
    """Each turn ends exactly at its first stop tag."""
    for segment, after_tag in find_stop_tags(sequence, tokenizer):
        if after_tag is None:
            if segment.finish == "tag":
                yield Problem(segment.end - 1, "the turn is said to end at a stop tag, but holds none")
        elif after_tag < segment.end:
            yield Problem(after_tag, "a sampled token follows the stop tag")


def find_stop_tags(
    sequence: SequenceRecord, tokenizer: Tokenizer
) -> Iterator[tuple[SegmentRecord, int | None]]:
    """Each sampled segment, with the position after its turn's first stop tag if it has one."""
    turn_start = 0
    for segment in sequence.segments:
        if segment.origin == "policy":
            turn = sequence.response_ids[turn_start : segment.end]
            stop = find_stop(tokenizer, turn, segment.stop, segment.quoted_answers)
            yield segment, (turn_start + stop.kept if stop else None)
        if segment.finish not in MID_TURN:
            turn_start = segment.end


def check_retokenising(sequence: SequenceRecord, tokenizer: Tokenizer) -> Iterator[Problem]:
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
    differences = (at for at, (old, new) in enumerate(zip(stored, again, strict=False)) if old != new)
    at = next(differences, len(stored) - 1)
    before = [tokenizer.decode([token]) for token in stored[at : at + 3]]
    after = [tokenizer.decode([token]) for token in again[at : at + 3]]
    yield Problem(at - len(sequence.prompt_ids), f"{before} would become {after}")


def _first_difference(tokenizer: Tokenizer, ids: list[int], text: str) -> int:
    def differs(at: int) -> bool:
        return not text.startswith(tokenizer.decode(ids[: at + 1]).rstrip("\ufffd"))

    return bisect_left(range(len(ids)), True, key=differs)
