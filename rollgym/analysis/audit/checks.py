"""Checks that stored episodes hold exactly what the model saw and sampled."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollgym.analysis.audit import structure, text
from rollgym.analysis.audit.logprobs import SampledToken, recompute
from rollgym.analysis.audit.result import AuditResult, Fault, Problem
from rollgym.analysis.audit.tolerance import judge_differences
from rollgym.core.choices import Trie
from rollgym.errors import InputError
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord

# A model's embedding table is often padded beyond its tokenizer's vocabulary.
_VOCABULARY_PADDING = 4096


@dataclass
class Audit:
    """Checks episodes one at a time, and keeps count in `result`.

    Text and stop tags need the `tokenizer`, and log-probs the `model`. `versions` names the weight
    versions that the model stands for; None is all. `tries` holds the choices of constrained turns.
    """

    tokenizer: Tokenizer | None = None
    model: Any = None
    tolerance: float = 1e-3
    versions: Collection[str] | None = None
    tries: Mapping[str, Trie] = field(default_factory=dict)
    result: AuditResult = field(default_factory=AuditResult)

    def __post_init__(self) -> None:
        if not self.tolerance >= 0:
            raise InputError(f"the tolerance must be 0 or more, not {self.tolerance}")

    @property
    def sampled(self) -> int:
        return self.result.sampled

    @property
    def recomputed(self) -> int:
        return self.result.recomputed

    @property
    def unchecked(self) -> Counter[str]:
        return self.result.unchecked

    def check(self, record: Record) -> Problem | None:
        """Find the first problem in an episode that rollgym recorded."""
        self._count(record)
        return next(self._problems(record), None)

    def check_outside(self, record: Record, *, has_logprobs: bool) -> list[tuple[Fault, Problem]]:
        """Find every problem in another pipeline's episode, of which only the tokens are known."""
        self._count(record)
        return list(self._faults(record, has_logprobs))

    def _count(self, record: Record) -> None:
        self.result.episodes += 1
        self.result.sampled += sum(s.end - s.start for s in record.segments if s.origin == "policy")
        self.result.text_checked = self.tokenizer is not None

    def _problems(self, record: Record) -> Iterator[Problem]:
        """Each check relies on those before it, so only the first problem may be asked for."""
        yield from structure.check_outcome(record)
        yield from structure.check_layout(record)
        yield from structure.check_mask(record)
        if self.tokenizer:
            yield from text.check_text(record, self.tokenizer)
            yield from text.check_stops(record, self.tokenizer)
        yield from structure.check_choices(record, self.tries)
        if problem := self._check_logprobs(record):
            yield problem
        yield from structure.check_checksums(record)

    def _faults(self, record: Record, has_logprobs: bool) -> Iterator[tuple[Fault, Problem]]:
        ids, masks, logprobs = len(record.response_ids), len(record.loss_mask), len(record.logprobs)
        if masks != ids or (has_logprobs and logprobs != ids):
            yield Fault.LENGTHS, Problem(None, f"{ids} ids, {masks} mask entries and {logprobs} log-probs")
            return
        if self.tokenizer:
            yield from self._text_faults(record, self.tokenizer)
        if not (has_logprobs and record.prompt_ids):
            self.result.unchecked_episodes += 1
        if not has_logprobs:
            return
        for position, logprob in enumerate(record.logprobs):
            if record.loss_mask[position] and not structure.is_logprob(logprob):
                yield Fault.LOGPROBS, Problem(position, f"the log-prob is {logprob}")
                return
        if record.prompt_ids and (problem := self._check_logprobs(record)):
            yield Fault.DRIFT, problem

    def _text_faults(self, record: Record, tokenizer: Tokenizer) -> Iterator[tuple[Fault, Problem]]:
        highest = max(record.prompt_ids + record.response_ids, default=0)
        if highest >= tokenizer.size + _VOCABULARY_PADDING:
            raise InputError(f"the tokenizer has no id {highest}; is it the model's?")
        for segment, after_tag in text.find_stop_tags(record, tokenizer):
            rest = [] if after_tag is None else record.response_ids[after_tag : segment.end]
            # Other pipelines let the model end its turn after an answer, which is no overrun.
            ends_turn = len(rest) == 1 and tokenizer.is_control(rest[0])
            if rest and not ends_turn:
                self.result.after_stop += len(rest)
                excerpt = tokenizer.decode(rest)[:60]
                yield Fault.AFTER_STOP, Problem(after_tag, f"{len(rest)} tokens, {excerpt!r}")
        for problem in text.check_retokenising(record, tokenizer):
            yield Fault.RETOKENISED, problem

    def _check_logprobs(self, record: Record) -> Problem | None:
        tokens = [token for segment in record.segments for token in self._reproducible(record, segment)]
        if not tokens:
            return None
        highest = max(record.prompt_ids + record.response_ids)
        if highest >= self.model.get_input_embeddings().num_embeddings:
            return Problem(None, f"the model has no id {highest}; is it the one that was sampled?")
        return judge_differences(recompute(self.model, record, tokens), self.tolerance, self.result)

    def _reproducible(self, record: Record, segment: SegmentRecord) -> Iterator[SampledToken]:
        """The segment's sampled tokens whose log-probs can be recomputed. The rest count as unchecked."""
        if segment.origin == "env":
            return
        logprobs = segment.masked_logprobs or record.logprobs[segment.start : segment.end]
        temperature = 1.0 if segment.logprob_kind == "raw" else segment.temperature or 1.0
        for position, logprob in enumerate(logprobs, segment.start):
            if reason := self._why_unchecked(segment, position):
                self.result.unchecked[reason] += 1
                continue
            allowed: tuple[int, ...] = ()
            if segment.logprob_kind == "constrained":
                trie = self.tries[segment.choices or ""]
                allowed = trie.following(record.response_ids[segment.start : position])
            yield SampledToken(position, record.response_ids[position], logprob, temperature, allowed)

    def _why_unchecked(self, segment: SegmentRecord, position: int) -> str | None:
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
