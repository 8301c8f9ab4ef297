"""Reads rollouts that another pipeline made, and audits their ids, masks and log-probs."""

import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.result import AuditResult
from rollgym.analysis.audit.slime_dump import read_dump
from rollgym.data.columns import find, pick, unpack
from rollgym.data.rows import read_rows
from rollgym.errors import InputError
from rollgym.policies.hf.loading import load_model
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord

_WHOLE = ("tokens", "input_ids", "ids", "token_ids")
_PROMPT = ("prompt_ids", "prompt_token_ids")
_RESPONSE = ("response_ids", "completion_ids")
_MASK = ("loss_mask", "response_mask", "env_mask", "mask")
_LOGPROBS = ("logprobs", "log_probs", "rollout_log_probs", "response_logprobs", "rollout_logprobs")


class _Rollout(NamedTuple):
    """A row's tokens. The mask and the log-probs are the response's."""

    prompt: list[int]
    response: list[int]
    mask: list[int]
    logprobs: list[float] | None


def audit_file(
    path: Path,
    *,
    stops: Sequence[str],
    temperature: float,
    model: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    tolerance: float = 1e-3,
    progress: Callable[[int], None] = lambda episodes: None,
) -> AuditResult:
    """Audit every episode of a file, to show how common each fault is."""
    if not (tokenizer or model) or "" in stops:
        raise InputError(
            "to find stop tags in a file's ids, name its --tokenizer or --model, and no empty tag"
        )
    audit = Audit(Tokenizer.load(tokenizer or model), tolerance=tolerance)
    if model:
        audit.model = load_model(model, device)
    result = audit.result
    for row in read_dump(path) if zipfile.is_zipfile(path) else read_rows(path):
        with row.blame():
            rollout = _read_rollout(row.fields)
            record = _to_record(rollout, stops, temperature)
            found = audit.check_outside(record, has_logprobs=rollout.logprobs is not None)
        # In reverse, so that the first problem of each kind is the one that stays.
        for fault, problem in dict(reversed(found)).items():
            result.add_fault(fault, problem.describe(row.place))
        progress(result.episodes)
    if not result.episodes:
        raise InputError(f"{path} holds no episodes")
    return result


def _to_record(rollout: _Rollout, stops: Sequence[str], temperature: float) -> Record:
    """Take each stretch of the mask for a turn or an observation. Lengths that disagree give neither."""
    prompt, response, mask, logprobs = rollout
    segments = []
    if len(mask) == len(response) and (logprobs is None or len(logprobs) == len(response)):
        start = 0
        for trained, stretch in groupby(mask):
            end = start + len(list(stretch))
            segment = SegmentRecord("policy" if trained else "env", start, end, text="", stop=tuple(stops))
            segment.temperature, segment.logprob_kind = temperature, "tempered"
            segments.append(segment)
            start = end
    return Record(
        task_id="",
        source="",
        sample=0,
        status="completed",
        reason=None,
        reward=0.0,
        metrics={},
        prompt_ids=prompt,
        response_ids=response,
        loss_mask=mask,
        logprobs=logprobs or [],
        segments=segments,
    )


def _read_rollout(row: Mapping[str, Any]) -> _Rollout:
    prompt, response, whole = (_numbers(row, names, int) for names in (_PROMPT, _RESPONSE, _WHOLE))
    mask = _numbers(row, _MASK, float | bool)
    if mask:
        mask = [int(bool(entry)) for entry in mask]
    logprobs = _numbers(row, _LOGPROBS, float | None)
    if logprobs:
        logprobs = [math.nan if logprob is None else logprob for logprob in logprobs]
    if response is None:
        prompt, response = _split_whole(row, whole, mask)
    prompt = prompt or []
    if min(prompt + response, default=0) < 0:
        raise InputError("an id is negative")

    def without_prompt(values: Any) -> Any:
        covers_prompt = values and len(values) == len(prompt) + len(response)
        return values[len(prompt) :] if covers_prompt else values

    mask = [1] * len(response) if mask is None else without_prompt(mask)
    return _Rollout(prompt, response, mask, without_prompt(logprobs))


def _split_whole(
    row: Mapping[str, Any], whole: list[int] | None, mask: list[int] | None
) -> tuple[list[int], list[int]]:
    """Divide one list of ids into prompt and response, by `response_length` or else by the mask."""
    length = pick(row, ("response_length",))
    if whole is not None and mask is not None and not isinstance(length, int):
        covers_prompt = len(mask) == len(whole) and 1 in mask
        length = len(mask) - mask.index(1) if covers_prompt else len(mask)
    if whole is None or not isinstance(length, int):
        raise InputError(
            f"expected prompt_ids and response_ids, or one of {', '.join(_WHOLE)} with a mask or a "
            f"response_length; the row has {', '.join(list(map(str, row))[:20])}"
        )
    start = max(0, len(whole) - length)
    return whole[:start], whole[start:]


def _numbers(row: Mapping[str, Any], names: tuple[str, ...], kind: Any) -> Any:
    """The list in the first of these columns that the row has, or None."""
    try:
        return msgspec.convert(unpack(pick(row, names)), list[kind] | None, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"`{find(row, names)}` must be a list of numbers: {error}") from None
