"""Checks that stored episodes hold exactly what the model saw and sampled."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgym.analysis.audit import text
from rollgym.analysis.audit.logprobs.check import LogprobCheck
from rollgym.analysis.audit.logprobs.comparison import Reference, SampledToken
from rollgym.analysis.audit.result import AuditFault, AuditResult
from rollgym.core.choices import Trie
from rollgym.errors import InputError
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.columns import Problem, check_checksums, sequence_name
from rollgym.rollout.segments import EpisodeSequence, PolicySegment, Segment
from rollgym.rollout.trajectory import Trajectory

# A model's embedding table is often padded beyond its tokenizer's vocabulary.
_VOCABULARY_PADDING = 4096


@dataclass
class Audit:
    """Checks episodes one at a time, and keeps count in `result`.

    Text and stop tags need the `tokenizer`. Log-probs need the `model`, which is a `Reference` or a
    transformers model in float32. `versions` names the weight versions that the model stands for; None is
    all. `tries` holds the choices of constrained turns. Call `conclude` after the last episode.
    """

    tokenizer: Tokenizer | None = None
    model: Any = None
    tolerance: float | None = None
    versions: Collection[str] | None = None
    tries: Mapping[str, Trie] = field(default_factory=dict)
    result: AuditResult = field(default_factory=AuditResult)

    def __post_init__(self) -> None:
        self._reference: Reference | None = self.model
        if self.model is not None and not isinstance(self.model, Reference):
            from rollgym.analysis.audit.logprobs.local import LocalReference  # it needs torch

            self._reference = LocalReference(self.model)
        self.logprobs = LogprobCheck(self._reference.precision if self._reference else None, self.tolerance)

    def check(
        self, record: Trajectory, *, name: str = "the episode", in_sample: bool = True
    ) -> Problem | None:
        """Find the first problem in an episode that rollgym recorded, in any of its sequences.

        `name` is what a diagnosis calls it. Unless it is `in_sample`, its log-probs are not recomputed.
        """
        self._count(record.sequences)
        count = len(record.sequences)
        for number, sequence in enumerate(record.sequences, 1):
            label = sequence_name(sequence, number, count)
            problems = self._problems(sequence, name if count == 1 else f"{name}, {label}", in_sample)
            if problem := next(problems, None):
                return problem.in_sequence(sequence, number, count)
        return None

    def check_outside(
        self, sequence: EpisodeSequence, *, has_logprobs: bool, name: str, in_sample: bool
    ) -> list[tuple[AuditFault, Problem]]:
        """Find every problem in another pipeline's episode, of which only the tokens are known."""
        self._count([sequence])
        return list(self._faults(sequence, has_logprobs, name, in_sample))

    def conclude(self) -> AuditResult:
        """Test all log-probs together, and name the cause if any failed."""
        self.logprobs.conclude(self.result)
        return self.result

    def _count(self, sequences: Sequence[EpisodeSequence]) -> None:
        self.result.episodes += 1
        for sequence in sequences:
            self.result.sampled += sum(s.end - s.start for s in sequence.segments if s.origin == "policy")
        self.result.text_checked = self.tokenizer is not None

    def _problems(self, sequence: EpisodeSequence, name: str, in_sample: bool) -> Iterator[Problem]:
        """Each check relies on those before it, so only the first problem may be asked for."""
        yield from text.check_logprob_values(sequence)
        if self.tokenizer:
            yield from text.check_text(sequence, self.tokenizer)
            yield from text.check_stops(sequence, self.tokenizer)
        yield from text.check_choices(sequence, self.tries)
        if problem := self._check_logprobs(sequence, name, in_sample):
            yield problem
        yield from check_checksums(sequence)

    def _faults(
        self, sequence: EpisodeSequence, has_logprobs: bool, name: str, in_sample: bool
    ) -> Iterator[tuple[AuditFault, Problem]]:
        if self.tokenizer:
            yield from self._text_faults(sequence, self.tokenizer)
        if not (has_logprobs and sequence.prompt_ids):
            self.result.unchecked_episodes += 1
        if not has_logprobs:
            return
        if problem := next(text.check_logprob_values(sequence), None):
            yield AuditFault.LOGPROBS, problem
        elif sequence.prompt_ids and (problem := self._check_logprobs(sequence, name, in_sample)):
            yield AuditFault.DRIFT, problem

    def _text_faults(
        self, sequence: EpisodeSequence, tokenizer: Tokenizer
    ) -> Iterator[tuple[AuditFault, Problem]]:
        highest = max(sequence.prompt_ids + sequence.response_ids, default=0)
        if highest >= tokenizer.size + _VOCABULARY_PADDING:
            raise InputError(f"the tokenizer has no id {highest}; is it the model's?")
        for segment, after_tag in text.find_stop_tags(sequence, tokenizer):
            rest = () if after_tag is None else segment.ids[after_tag - segment.start :]
            # Other pipelines let the model end its turn after an answer, which is no overrun.
            ends_turn = len(rest) == 1 and tokenizer.is_control(rest[0])
            if rest and not ends_turn:
                self.result.after_stop += len(rest)
                excerpt = tokenizer.decode(rest)[:60]
                yield AuditFault.AFTER_STOP, Problem(after_tag, f"{len(rest)} tokens, {excerpt!r}")
        for problem in text.check_retokenising(sequence, tokenizer):
            yield AuditFault.RETOKENISED, problem

    def _check_logprobs(self, sequence: EpisodeSequence, name: str, in_sample: bool) -> Problem | None:
        tokens = [token for s in sequence.segments for token in self._reproducible(sequence, s, in_sample)]
        if not tokens or self._reference is None:
            return None
        highest = max(sequence.prompt_ids + sequence.response_ids)
        if highest >= self._reference.id_limit:
            return Problem(None, f"the model has no id {highest}; is it the one that was sampled?")
        comparison = self._reference.compare(sequence.prompt_ids, sequence.response_ids, tokens)
        self.result.recomputed += len(tokens)
        return self.logprobs.judge(comparison, name)

    def _reproducible(
        self, sequence: EpisodeSequence, segment: Segment, in_sample: bool
    ) -> Iterator[SampledToken]:
        """The segment's sampled tokens whose log-probs can be recomputed. The rest count as unchecked."""
        if segment.origin == "env":
            return
        temperature = 1.0 if segment.logprob_kind == "raw" else segment.temperature or 1.0
        for at, (token, logprob) in enumerate(zip(segment.ids, segment.logprobs, strict=True)):
            position = segment.start + at
            reason = self._why_unchecked(segment, position, len(sequence.prompt))
            if reason or not in_sample:
                self.result.unchecked[reason or "not in the sample"] += 1
                continue
            allowed: tuple[int, ...] = ()
            if segment.logprob_kind == "constrained":
                trie = self.tries[segment.choices or ""]
                allowed = trie.following(segment.ids[:at])
            yield SampledToken(position, token, logprob, temperature, allowed)

    def _why_unchecked(self, segment: PolicySegment, position: int, prompt_length: int) -> str | None:
        if segment.logprob_kind == "none":
            return "scripted, so no model sampled them"
        if self._reference is None:
            return "no model was given"
        if not self._reference.can_score(prompt_length + position + 1):
            return "beyond the longest prompt that the server takes"
        if segment.logprob_kind == "constrained" and segment.choices not in self.tries:
            return "sampled under a constraint or penalty"
        if self.versions is not None:
            spans = segment.weight_versions
            version = next((span.version for span in spans if span.start <= position < span.end), None)
            if version not in self.versions:
                return f"sampled by weight version {version}"
        return None
