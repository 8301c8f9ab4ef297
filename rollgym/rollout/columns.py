"""How a stored line holds a sequence's tokens: as flat lists, which its segments point into."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from rollgym.core.records import MAIN_ROLE
from rollgym.rollout.segments import EpisodeSequence, ExactTokens, Segment, checksum

TokensT = TypeVar("TokensT", bound=ExactTokens)


class Problem(NamedTuple):
    """Something that is wrong with an episode."""

    #: An index into `response_ids`, where the problem has a place.
    position: int | None
    text: str

    def describe(self, episode: str) -> str:
        """The problem as one line, after the name of its episode."""
        place = "" if self.position is None else f", position {self.position}"
        return f"{episode}{place}: {self.text}"

    def in_sequence(self, sequence: ExactTokens, number: int, count: int) -> "Problem":
        """The problem with its sequence named, if the episode has several."""
        if count == 1:
            return self
        return self._replace(text=f"in {sequence_name(sequence, number, count)}, {self.text}")


def sequence_name(sequence: ExactTokens, number: int, count: int) -> str:
    role = "" if sequence.role == MAIN_ROLE else f" (role {sequence.role})"
    return f"sequence {number} of {count}{role}"


def with_columns(sequence: ExactTokens, *, with_meta: bool) -> dict[str, Any]:
    """The sequence's fields as they are stored. `with_meta` keeps what the server said beside the tokens."""
    logprobs = sequence.logprobs
    for segment in sequence.segments:
        if segment.origin == "policy" and segment.masked:
            logprobs[segment.start : segment.end] = [0.0] * len(segment.ids)
    fields = {name: value for name, value in asdict(sequence).items() if name != "prompt"} | {
        "prompt_ids": sequence.prompt,
        "response_ids": sequence.response_ids,
        "loss_mask": sequence.loss_mask,
        "logprobs": logprobs,
        "segments": [_without_tokens(segment, with_meta) for segment in sequence.segments],
    }
    if isinstance(sequence, EpisodeSequence) and sequence.observation:
        fields["observation"] = _without_tokens(sequence.observation, with_meta)
    if sequence.role == MAIN_ROLE:
        del fields["role"]
        fields.pop("trained", None)
    return fields


def _without_tokens(segment: Segment, with_meta: bool) -> Segment:
    seconds = round(segment.seconds, 6)
    if segment.origin == "env":
        return replace(segment, ids=(), seconds=seconds)
    meta, per_token = (segment.meta, segment.per_token) if with_meta else ({}, {})
    return replace(segment, ids=(), logprobs=(), seconds=seconds, meta=meta, per_token=per_token)


class Columns(Struct):
    """The flat lists of one sequence of a line."""

    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]
    loss_mask: tuple[int, ...]
    logprobs: tuple[float, ...]

    def problems(self, sequence: ExactTokens) -> Iterator[Problem]:
        """Where the lists and the segments disagree. Each check relies on those before it."""
        yield from self._check_ids()
        yield from self._check_layout(sequence)
        yield from self._check_mask(sequence)

    def fill(self, sequence: TokensT) -> TokensT:
        """The sequence with its tokens put back. It must have no `problems`."""
        segments: list[Segment] = []
        for segment in sequence.segments:
            ids = self.response_ids[segment.start : segment.end]
            if segment.origin == "env":
                segments.append(replace(segment, ids=ids))
            else:
                logprobs = segment.masked_logprobs or self.logprobs[segment.start : segment.end]
                segments.append(replace(segment, ids=ids, logprobs=logprobs))
        filled = {"prompt": self.prompt_ids, "segments": tuple(segments)}
        if isinstance(sequence, EpisodeSequence) and (answer := sequence.observation):
            return replace(
                sequence,
                **filled,
                observation=replace(answer, ids=self.prompt_ids[answer.start : answer.end]),
            )
        return replace(sequence, **filled)

    def _check_ids(self) -> Iterator[Problem]:
        if self.response_ids and not self.prompt_ids:
            yield Problem(None, "the prompt is empty")
        ids = self.prompt_ids + self.response_ids
        if ids and not 0 <= min(ids) <= max(ids) < 2**31:
            yield Problem(None, f"its ids run from {min(ids)} to {max(ids)}, which no vocabulary does")

    def _check_layout(self, sequence: ExactTokens) -> Iterator[Problem]:
        """The ids, mask and log-probs are of one length, and the segments cover them without gaps."""
        ids, masks, logprobs = len(self.response_ids), len(self.loss_mask), len(self.logprobs)
        if not ids == masks == logprobs:
            yield Problem(
                min(ids, masks, logprobs), f"{ids} ids have {masks} mask entries and {logprobs} log-probs"
            )
        at = 0
        for segment in sequence.segments:
            if segment.start != at or not at <= segment.end <= ids:
                yield Problem(at, f"the next segment spans {segment.start} to {segment.end} of {ids} ids")
            kept = segment.masked_logprobs if segment.origin == "policy" else None
            if kept is not None and len(kept) != segment.end - at:
                yield Problem(at, "the segment's masked log-probs are not as many as its ids")
            at = segment.end
        if at != ids:
            yield Problem(at, f"the segments cover {at} of {ids} ids")

    def _check_mask(self, sequence: ExactTokens) -> Iterator[Problem]:
        """Only the policy's tokens are trained on, and only those have log-probs."""
        for segment in sequence.segments:
            trained = int(segment.origin == "policy" and not segment.masked)
            masks = self.loss_mask[segment.start : segment.end]
            if masks.count(trained) != len(masks):
                at = next(at for at, mask in enumerate(masks) if mask != trained)
                yield Problem(
                    segment.start + at, f"the mask is {masks[at]} on a token from the {segment.origin}"
                )
            if not trained and any(self.logprobs[segment.start : segment.end]):
                at = next(at for at in range(segment.start, segment.end) if self.logprobs[at])
                yield Problem(at, f"the log-prob is {self.logprobs[at]} under mask 0")


def check_checksums(sequence: ExactTokens) -> Iterator[Problem]:
    """No id has changed since the model had it."""
    crc, verified = checksum(sequence.prompt), 0
    for segment in sequence.segments:
        crc = checksum(segment.ids, crc)
        if segment.origin == "env":
            continue
        if segment.crc != crc:
            start = "here" if verified else "the prompt's start"
            yield Problem(verified, f"the ids from {start} to {segment.end} are not those that the model had")
        verified = segment.end
