"""Audits rollouts that another pipeline made, from their ids, masks and log-probs alone."""

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from rollgym.analysis.audit.checks import Audit, Problem
from rollgym.analysis.audit.slime_dump import read_dump
from rollgym.data.columns import find, pick, unpack
from rollgym.data.rows import read_rows
from rollgym.errors import InputError
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord

_WHOLE, _PROMPT, _RESPONSE = (
    ("tokens", "input_ids", "ids", "token_ids"),
    ("prompt_ids", "prompt_token_ids"),
    ("response_ids", "completion_ids"),
)
_MASK = ("loss_mask", "response_mask", "env_mask", "mask")
_LOGPROBS = ("logprobs", "log_probs", "rollout_log_probs", "response_logprobs", "rollout_logprobs")

#: What can be found. All but the last fail the audit.
KINDS = {
    "lengths": "ids, mask and log-probs differ in length",
    "logprobs": "a trained token has no valid log-prob",
    "after stop": "tokens after a stop tag are trained on",
    "drift": "log-probs are not the model's for these ids",
    "retokenised": "a context tokenises differently as text, which is drift if the pipeline sends text",
}
_HARMLESS = "retokenised"


@dataclass
class Tally:
    episodes: int = 0
    first: str = ""


@dataclass
class OutsideAudit:
    """Goes through every episode, to show how common each fault is."""

    audit: Audit
    stops: Sequence[str]
    temperature: float
    episodes: int = 0
    trained: int = 0
    after_stop: int = 0
    #: Episodes with no log-probs or no prompt, whose drift cannot be checked.
    unchecked: int = 0
    largest_drift: float = 0.0
    found: dict[str, Tally] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return bool(self.found.keys() - {_HARMLESS})

    def check_file(self, path: Path) -> Iterator[None]:
        """Yields after each episode."""
        for row in read_dump(path) if zipfile.is_zipfile(path) else read_rows(path):
            with row.blame():
                problems = list(self._check(row.fields))
            for kind, problem in dict(reversed(problems)).items():
                tally = self.found.setdefault(kind, Tally())
                place = "" if problem.position is None else f", position {problem.position}"
                tally.episodes, tally.first = (
                    tally.episodes + 1,
                    tally.first or f"{row.place}{place}: {problem.text}",
                )
            self.episodes += 1
            yield
        if not self.episodes:
            raise InputError(f"{path} holds no episodes")

    def _check(self, row: Mapping[str, Any]) -> Iterator[tuple[str, Problem]]:
        prompt, response, mask, logprobs = _parts(row)
        if {len(mask), len(mask if logprobs is None else logprobs)} != {len(response)}:
            counts = f"{len(response)} ids, {len(mask)} mask entries and {len(logprobs or ())} log-probs"
            yield "lengths", Problem(None, counts)
            return
        record = self._record(prompt, response, mask, logprobs or [0.0] * len(mask))
        turns = [segment for segment in record.segments if segment.origin == "policy"]
        self.trained += sum(mask)
        if tokenizer := self.audit.tokenizer:
            if max(prompt + response, default=0) >= tokenizer.size + 4096:
                raise InputError(f"the tokenizer has no id {max(prompt + response)}; is it the model's?")
            yield from (("after stop", p) for turn in turns for p in self._overrun(tokenizer, response, turn))
            yield from ((_HARMLESS, problem) for problem in _retokenised(tokenizer, record, turns))
        self.unchecked += logprobs is None or not prompt
        if logprobs is None:
            return
        if bad := [at for at, logprob in enumerate(logprobs) if mask[at] and not -math.inf < logprob <= 1e-5]:
            yield "logprobs", Problem(bad[0], f"the log-prob is {logprobs[bad[0]]}")
        elif self.audit.model is not None and prompt:
            yield from (("drift", problem) for problem in self._drift(record))

    def _drift(self, record: Record) -> Iterator[Problem]:
        for problem in self.audit.recompute(record):
            yield problem
            # That stopped at the first token out of bounds. Only the worst tells rounding from a fault.
            lenient = Audit(model=self.audit.model, tolerance=math.inf)
            list(lenient.recompute(record))
            self.largest_drift = max(self.largest_drift, lenient.largest_error)

    def _overrun(self, tokenizer: Tokenizer, ids: list[int], turn: SegmentRecord) -> Iterator[Problem]:
        if stop := find_stop(tokenizer, ids[turn.start : turn.end], self.stops):
            rest = ids[turn.start + stop.kept : turn.end]
            # Ending the turn after an answer is no overrun.
            if rest and not (len(rest) == 1 and tokenizer.is_control(rest[0])):
                self.after_stop += len(rest)
                yield Problem(turn.start + stop.kept, f"{len(rest)} tokens, {tokenizer.decode(rest)[:60]!r}")

    def _record(
        self, prompt: list[int], response: list[int], mask: list[int], logprobs: list[float]
    ) -> Record:
        segments, start = [], 0
        for trained, run in groupby(mask):
            segment = SegmentRecord(
                "policy" if trained else "env", start, start := start + len(list(run)), ""
            )
            segment.temperature, segment.logprob_kind = self.temperature, "tempered"
            segments.append(segment)
        outcome: dict[str, Any] = {"status": "completed", "reason": None, "reward": 0.0, "metrics": {}}
        tokens: dict[str, Any] = {
            "prompt_ids": prompt,
            "response_ids": response,
            "loss_mask": mask,
            "logprobs": logprobs,
        }
        return Record(task_id="", source="", sample=0, segments=segments, **outcome, **tokens)


def _parts(row: Mapping[str, Any]) -> tuple[list[int], list[int], list[int], list[float] | None]:
    """The prompt, and the response with its mask and log-probs. Those two may also cover the prompt."""

    def numbers(names: tuple[str, ...], kind: Any) -> Any:
        try:
            return msgspec.convert(unpack(pick(row, names)), list[kind] | None, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"`{find(row, names)}` must be a list of numbers: {error}") from None

    prompt, response, whole = (numbers(names, int) for names in (_PROMPT, _RESPONSE, _WHOLE))
    mask, logprobs = numbers(_MASK, float | bool), numbers(_LOGPROBS, float | None)
    mask, logprobs = (
        mask and [int(bool(m)) for m in mask],
        logprobs and [math.nan if p is None else p for p in logprobs],
    )
    length = pick(row, ("response_length",))
    if response is None:
        if whole is None or (mask is None and not isinstance(length, int)):
            raise InputError(
                f"expected prompt_ids and response_ids, or one of {', '.join(_WHOLE)} with a mask or a "
                f"response_length; the row has {', '.join(list(map(str, row))[:20])}"
            )
        if not isinstance(length, int):
            length = len(mask) - (mask.index(1) if len(mask) == len(whole) and 1 in mask else 0)
        prompt, response = whole[: max(0, len(whole) - length)], whole[max(0, len(whole) - length) :]
    prompt = prompt or []
    if min(prompt + response, default=0) < 0:
        raise InputError("an id is negative")
    mask, logprobs = (
        v[len(prompt) :] if v and len(v) == len(prompt + response) else v for v in (mask, logprobs)
    )
    return prompt, response, [1] * len(response) if mask is None else mask, logprobs


def _retokenised(tokenizer: Tokenizer, record: Record, turns: list[SegmentRecord]) -> Iterator[Problem]:
    if len(turns) < 2:
        return
    stored = record.prompt_ids + record.response_ids[: turns[-1].start]
    again = tokenizer.encode_prompt(tokenizer.decode(stored))
    # From the end, since a tokenizer may treat the very start of a text specially.
    if again[-turns[-1].start :] != stored[-turns[-1].start :]:
        at = next((n for n, (a, b) in enumerate(zip(stored, again, strict=False)) if a != b), len(stored) - 1)
        ours, theirs = ([tokenizer.decode([token]) for token in ids[at : at + 3]] for ids in (stored, again))
        yield Problem(at - len(record.prompt_ids), f"{ours} would become {theirs}")
