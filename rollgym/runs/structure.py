"""The checks of an episode that need neither a tokenizer nor a model."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from rollgym.core.choices import Trie
from rollgym.rollout.record import Record, SequenceRecord
from rollgym.rollout.segments import checksum

# Rounding can put a certain token's log-prob just above zero.
_HIGHEST_LOGPROB = 1e-5


class Problem(NamedTuple):
    #: An index into `response_ids`, where the problem has a place.
    position: int | None
    text: str

    def describe(self, episode: str) -> str:
        """The problem as one line, after the name of its episode."""
        place = "" if self.position is None else f", position {self.position}"
        return f"{episode}{place}: {self.text}"

    def in_sequence(self, number: int, count: int) -> "Problem":
        """The problem with its sequence named, if the episode has several."""
        return self if count == 1 else self._replace(text=f"in sequence {number} of {count}, {self.text}")


def first_problem(record: Record) -> Problem | None:
    """Where the record contradicts itself. These checks are quick enough for every reader."""
    if problem := next(_check_outcome(record), None):
        return problem
    sequences = record.sequences
    for number, sequence in enumerate(sequences, 1):
        # Each check relies on those before it.
        problems = chain(_check_ids(sequence), _check_layout(sequence), _check_mask(sequence))
        if problem := next(problems, None):
            return problem.in_sequence(number, len(sequences))
    return None


def is_logprob(value: float) -> bool:
    """Whether a token that was sampled can have this log-prob."""
    return -math.inf < value <= _HIGHEST_LOGPROB


def _check_outcome(record: Record) -> Iterator[Problem]:
    if (record.reward is None) != (record.status in ("failed", "aborted")):
        yield Problem(None, f"the episode is {record.status}, yet its reward is {record.reward}")
    if record.left_out and any(1 in one.loss_mask for one in record.sequences):
        yield Problem(None, "the episode is left out of training, yet its mask is not all 0")


def _check_ids(sequence: SequenceRecord) -> Iterator[Problem]:
    if sequence.response_ids and not sequence.prompt_ids:
        yield Problem(None, "the prompt is empty")
    ids = sequence.prompt_ids + sequence.response_ids
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        yield Problem(None, f"its ids run from {min(ids)} to {max(ids)}, which no vocabulary does")


def _check_layout(sequence: SequenceRecord) -> Iterator[Problem]:
    """The ids, mask and log-probs are of one length, and the segments cover them without gaps."""
    ids, masks, logprobs = len(sequence.response_ids), len(sequence.loss_mask), len(sequence.logprobs)
    if not ids == masks == logprobs:
        yield Problem(
            min(ids, masks, logprobs), f"{ids} ids have {masks} mask entries and {logprobs} log-probs"
        )
    at = 0
    for segment in sequence.segments:
        if segment.start != at or not at <= segment.end <= ids:
            yield Problem(at, f"the next segment spans {segment.start} to {segment.end} of {ids} ids")
        if segment.masked_logprobs is not None and len(segment.masked_logprobs) != segment.end - at:
            yield Problem(at, "the segment's masked log-probs are not as many as its ids")
        at = segment.end
    if at != ids:
        yield Problem(at, f"the segments cover {at} of {ids} ids")
    if sequence.segments and sequence.segments[-1].origin == "env":
        yield Problem(sequence.segments[-1].start, "the response ends on an observation")


def _check_mask(sequence: SequenceRecord) -> Iterator[Problem]:
    """Only the policy's tokens are trained on."""
    for segment in sequence.segments:
        trained = int(segment.origin == "policy" and segment.masked_logprobs is None)
        masks = sequence.loss_mask[segment.start : segment.end]
        if masks.count(trained) != len(masks):
            at = next(at for at, mask in enumerate(masks) if mask != trained)
            yield Problem(segment.start + at, f"the mask is {masks[at]} on a token from the {segment.origin}")


def check_logprob_values(sequence: SequenceRecord) -> Iterator[Problem]:
    """The trained tokens have log-probs, and no others do."""
    for position, (mask, logprob) in enumerate(zip(sequence.loss_mask, sequence.logprobs, strict=True)):
        valid = is_logprob(logprob) if mask else logprob == 0
        if not valid:
            yield Problem(position, f"the log-prob is {logprob} under mask {mask}")


def check_choices(sequence: SequenceRecord, tries: Mapping[str, Trie]) -> Iterator[Problem]:
    """Each constrained turn spells one of its choices."""
    for segment in sequence.segments:
        if trie := tries.get(segment.choices or ""):
            ids = sequence.response_ids[segment.start : segment.end]
            for at, token in enumerate(ids):
                if token not in trie.following(ids[:at]):
                    yield Problem(segment.start + at, f"id {token} is not among the turn's choices")


def check_checksums(sequence: SequenceRecord) -> Iterator[Problem]:
    """No id has changed since the model had it."""
    crc, verified = checksum(sequence.prompt_ids), 0
    for segment in sequence.segments:
        crc = checksum(sequence.response_ids[segment.start : segment.end], crc)
        if segment.crc not in (None, crc):
            start = "here" if verified else "the prompt's start"
            yield Problem(verified, f"the ids from {start} to {segment.end} are not those that the model had")
        if segment.crc is not None:
            verified = segment.end
