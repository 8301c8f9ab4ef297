"""Checks that stored episodes hold exactly what the model saw and sampled."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollgym.core.choices import Trie
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord
from rollgym.rollout.trajectory import MID_TURN, checksum


class Problem(NamedTuple):
    #: An index into `response_ids`, where the problem has a place.
    position: int | None
    text: str


class Sampled(NamedTuple):
    position: int
    logprob: float
    temperature: float
    #: The tokens that a constraint left; empty for all.
    allowed: tuple[int, ...]


@dataclass
class Audit:
    """Checks episodes one at a time, and keeps count.

    Text and stop tags need the `tokenizer`, and log-probs the `model`. `versions` names the weight
    versions that the model stands for; None is all. `tries` holds the choices of constrained turns.
    """

    tokenizer: Tokenizer | None = None
    model: Any = None
    tolerance: float = 1e-3
    versions: Collection[str] | None = None
    tries: Mapping[str, Trie] = field(default_factory=dict)

    episodes: int = 0
    sampled: int = 0
    recomputed: int = 0
    largest_error: float = 0.0
    #: Sampled tokens whose log-probs were not recomputed, by reason.
    unchecked: Counter[str] = field(default_factory=Counter)

    def check(self, record: Record) -> Problem | None:
        """The episode's first problem. Each check may rely on those before it."""
        self.episodes += 1
        checks = (
            _outcome,
            _layout,
            _mask,
            self._text,
            self._stops,
            self._choices,
            self.recompute,
            _checksums,
        )
        return next((problem for check in checks for problem in check(record)), None)

    def _text(self, record: Record) -> Iterator[Problem]:
        if (tokenizer := self.tokenizer) is None:
            return
        for segment in record.segments:
            ids = record.response_ids[segment.start : segment.end]
            if tokenizer.decode(ids) != segment.text:
                at = min(_first_difference(tokenizer, ids, segment.text), len(ids) - 1)
                found = tokenizer.decode(ids[at : at + 4])
                yield Problem(segment.start + at, f"the ids spell {found!r}, which is not the recorded text")

    def _stops(self, record: Record) -> Iterator[Problem]:
        if self.tokenizer is None:
            return
        start = 0
        for segment in record.segments:
            if segment.origin == "policy":
                stop = find_stop(self.tokenizer, record.response_ids[start : segment.end], segment.stop)
                if stop and start + stop.kept < segment.end:
                    yield Problem(start + stop.kept, "a sampled token follows the stop tag")
                if not stop and segment.finish == "tag":
                    yield Problem(segment.end - 1, "the turn is said to end at a stop tag, but holds none")
            if segment.finish not in MID_TURN:
                start = segment.end

    def _choices(self, record: Record) -> Iterator[Problem]:
        for segment in record.segments:
            if trie := self.tries.get(segment.choices or ""):
                ids = record.response_ids[segment.start : segment.end]
                for at, token in enumerate(ids):
                    if token not in trie.following(ids[:at]):
                        yield Problem(segment.start + at, f"id {token} is not among the turn's choices")

    def recompute(self, record: Record) -> Iterator[Problem]:
        tokens = [token for segment in record.segments for token in self._reproducible(record, segment)]
        if not tokens:
            return
        import torch

        ids, offset = record.prompt_ids + record.response_ids, len(record.prompt_ids)
        if max(ids) >= self.model.get_input_embeddings().num_embeddings:
            yield Problem(None, f"the model has no id {max(ids)}; is it the one that was sampled?")
            return
        # One plain pass over the whole episode: no cache, no batch, and no code of any policy.
        with torch.inference_mode():
            fed = torch.tensor([ids[: offset + tokens[-1].position]], device=self.model.device)
            before = torch.tensor([offset + token.position - 1 for token in tokens], device=self.model.device)
            logits = self.model(fed, use_cache=False, logits_to_keep=before).logits[0]
            rows = logits if len(logits) == len(before) else logits[before]
        for (position, recorded, temperature, allowed), row in zip(tokens, rows, strict=True):
            token, logits = record.response_ids[position], row.float() / temperature
            expected = float(logits[token] - (logits[list(allowed)] if allowed else logits).logsumexp(-1))
            if not abs(recorded - expected) <= self.tolerance:
                is_raw = abs(recorded - float(row.float().log_softmax(-1)[token])) <= self.tolerance
                hint = "; it fits temperature 1, as with SGLANG_RETURN_ORIGINAL_LOGPROB" if is_raw else ""
                yield Problem(position, f"id {token} has log-prob {recorded:.5f}, not {expected:.5f}{hint}")
                return
            self.recomputed += 1
            self.largest_error = max(self.largest_error, abs(recorded - expected))

    def _reproducible(self, record: Record, segment: SegmentRecord) -> Iterator[Sampled]:
        if segment.origin == "env":
            return
        logprobs = segment.masked_logprobs or record.logprobs[segment.start : segment.end]
        temperature = 1.0 if segment.logprob_kind == "raw" else segment.temperature or 1.0
        self.sampled += len(logprobs)
        for position, logprob in enumerate(logprobs, segment.start):
            if reason := self._obstacle(segment, position):
                self.unchecked[reason] += 1
            else:
                trie = self.tries[segment.choices or ""] if segment.logprob_kind == "constrained" else None
                allowed = trie.following(record.response_ids[segment.start : position]) if trie else ()
                yield Sampled(position, logprob, temperature, allowed)

    def _obstacle(self, segment: SegmentRecord, position: int) -> str | None:
        if segment.logprob_kind == "none":
            return "scripted, so no model sampled them"
        if self.model is None:
            return "no model was given"
        if segment.logprob_kind == "constrained" and segment.choices not in self.tries:
            return "sampled under a constraint or penalty"
        if segment.logprob_kind is None:
            return "their temperature was not recorded"
        if self.versions is not None:
            spans = segment.weight_versions or ()
            version = next((span.version for span in spans if span.start <= position < span.end), None)
            if version not in self.versions:
                return f"sampled by weight version {version}"
        return None


def _outcome(record: Record) -> Iterator[Problem]:
    if (record.reward is None) != (record.status in ("failed", "aborted")):
        yield Problem(None, f"the episode is {record.status}, yet its reward is {record.reward}")
    if record.response_ids and not record.prompt_ids:
        yield Problem(None, "the prompt is empty")
    ids = record.prompt_ids + record.response_ids
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        yield Problem(None, f"its ids run from {min(ids)} to {max(ids)}, which no vocabulary does")


def _layout(record: Record) -> Iterator[Problem]:
    lengths = ids, masks, logprobs = len(record.response_ids), len(record.loss_mask), len(record.logprobs)
    if not ids == masks == logprobs:
        yield Problem(min(lengths), f"{ids} ids have {masks} mask entries and {logprobs} log-probs")
    at = 0
    for segment in record.segments:
        if segment.start != at or not at <= segment.end <= ids:
            yield Problem(at, f"the next segment spans {segment.start} to {segment.end} of {ids} ids")
        if segment.masked_logprobs is not None and len(segment.masked_logprobs) != segment.end - at:
            yield Problem(at, "the segment's masked log-probs are not as many as its ids")
        at = segment.end
    if at != ids:
        yield Problem(at, f"the segments cover {at} of {ids} ids")
    if record.segments and record.segments[-1].origin == "env":
        yield Problem(record.segments[-1].start, "the episode ends on an observation")


def _mask(record: Record) -> Iterator[Problem]:
    for segment in record.segments:
        trained = segment.origin == "policy" and segment.masked_logprobs is None
        for position in range(segment.start, segment.end):
            mask, logprob = record.loss_mask[position], record.logprobs[position]
            if mask != trained:
                yield Problem(position, f"the mask is {mask} on a token from the {segment.origin}")
            if not (-math.inf < logprob <= 1e-5 if trained else logprob == 0):
                yield Problem(position, f"the log-prob is {logprob} under mask {mask}")


def _checksums(record: Record) -> Iterator[Problem]:
    crc, verified = checksum(record.prompt_ids), 0
    for segment in record.segments:
        crc = checksum(record.response_ids[segment.start : segment.end], crc)
        if segment.crc not in (None, crc):
            start = "here" if verified else "the prompt's start"
            yield Problem(verified, f"the ids from {start} to {segment.end} are not those that the model had")
        if segment.crc is not None:
            verified = segment.end


def _first_difference(tokenizer: Tokenizer, ids: list[int], text: str) -> int:
    def differs(at: int) -> bool:
        return not text.startswith(tokenizer.decode(ids[: at + 1]).rstrip("\ufffd"))

    return bisect_left(range(len(ids)), True, key=differs)
