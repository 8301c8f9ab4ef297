"""Reads one row of another pipeline's rollouts, in the usual layouts, and takes its padding off."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from rollgym.data.columns import find, pick, unpack
from rollgym.errors import InputError
from rollgym.policies.tokenizer import Tokenizer

_WHOLE = ("tokens", "input_ids", "ids", "token_ids")
_PROMPT = ("prompt_ids", "prompt_token_ids")
_RESPONSE = ("response_ids", "completion_ids")
_MASK = ("loss_mask", "response_mask", "env_mask", "tool_mask", "mask")
_LOGPROBS = (
    *("logprobs", "log_probs", "rollout_log_probs", "response_logprobs", "rollout_logprobs"),
    *("sampling_per_token_logps", "completion_logprobs"),
)


class Rollout(NamedTuple):
    """A row's tokens, without padding. The mask and the log-probs are the response's."""

    prompt: list[int]
    response: list[int]
    mask: list[int]
    logprobs: list[float] | None
    was_padded: bool
    #: How many pads after the response the row's mask trains on.
    trained_padding: int


class _Padding(NamedTuple):
    """How many pads stand before and after some ids."""

    left: int = 0
    right: int = 0

    def strip(self, values: list[Any]) -> list[Any]:
        return values[self.left : len(values) - self.right]


def read_rollout(row: Mapping[str, Any], tokenizer: Tokenizer) -> Rollout:
    mask = _flags(row, _MASK)
    logprobs = _numbers(row, _LOGPROBS, float | None)
    if logprobs:
        logprobs = [math.nan if logprob is None else logprob for logprob in logprobs]
    attention = _flags(row, ("attention_mask",))
    prompt, response = _read_ids(row, mask, logprobs, attention)

    prompt_flags, response_flags = _flags(row, ("prompt_mask",)), _flags(row, ("completion_mask",))
    # Some pipelines give these two names to the loss mask, which is 0 on the prompt and on observations.
    if prompt_flags and 1 not in prompt_flags:
        prompt_flags = None
        if mask is None:
            mask, response_flags = response_flags, None
    if attention is not None:
        prompt_flags, response_flags = _split_attention(attention, len(prompt), len(response))
    before = _prompt_padding(prompt, prompt_flags, tokenizer)
    after = _response_padding(response, response_flags, mask, logprobs, tokenizer)
    real_prompt, real_response = before.strip(prompt), after.strip(response)
    if min(real_prompt + real_response, default=0) < 0:
        raise InputError("an id is negative")

    def of_response(values: Any) -> Any:
        """A list may cover the prompt too, and may be padded or not. Any other is left as it is."""
        if values and len(values) == len(prompt) + len(response):
            return values[len(prompt) :]
        if values and len(values) != len(response) and len(values) == len(real_prompt) + len(real_response):
            return values[len(real_prompt) :]
        return values

    mask = [1] * len(real_response) if mask is None else of_response(mask)
    logprobs, trained_padding = of_response(logprobs), 0
    if len(mask) == len(response):
        # TRL pads its mask with ones, and multiplies it by `completion_mask`.
        if attention is not None or response_flags is None:
            trained_padding = sum(mask) - sum(after.strip(mask))
        mask = after.strip(mask)
    if logprobs and len(logprobs) == len(response):
        logprobs = after.strip(logprobs)
    return Rollout(real_prompt, real_response, mask, logprobs, any(before + after), trained_padding)


def _read_ids(
    row: Mapping[str, Any], mask: list[int] | None, logprobs: list[float] | None, attention: list[int] | None
) -> tuple[list[int], list[int]]:
    """The prompt and the response, with any padding."""
    response = _numbers(row, _RESPONSE, int)
    if response is not None:
        return _numbers(row, _PROMPT, int) or [], response
    whole, length = _numbers(row, _WHOLE, int), pick(row, ("response_length",))
    # verl's names. Elsewhere they may hold text.
    prompt, response = (unpack(pick(row, (name,))) for name in ("prompts", "responses"))
    if all(isinstance(ids, list) and ids and isinstance(ids[0], int) for ids in (prompt, response)):
        return _numbers(row, ("prompts",), int), _numbers(row, ("responses",), int)
    if whole is None or (mask is None and not isinstance(length, int)):
        raise InputError(
            f"expected prompt_ids and response_ids, or one of {', '.join(_WHOLE)} with a mask or a "
            f"response_length; the row has {', '.join(list(map(str, row))[:20])}"
        )
    pads = _run_length(attention[::-1], 0) if attention else 0
    start = _response_start(len(whole), pads, length if isinstance(length, int) else None, mask, logprobs)
    return whole[:start], whole[start:]


def _response_start(
    width: int, pads: int, length: int | None, mask: list[int] | None, logprobs: list[float] | None
) -> int:
    """Where the response starts among `width` ids that end in `pads`. A length may count those or not."""
    if mask and len(mask) == width and 1 in mask and (length is None or pads):
        return mask.index(1)
    if length is None:
        length = len(mask or ())
    if mask:
        counts_pads = len(mask) == length and _run_length(mask[::-1], 0) >= pads
    else:
        counts_pads = logprobs is not None and len(logprobs) == length and _filler_length(logprobs) >= pads
    return max(0, width - length - (0 if counts_pads else pads))


def _split_attention(
    attention: list[int], prompt: int, response: int
) -> tuple[list[int] | None, list[int] | None]:
    """The entries for a prompt and a response of these lengths. The mask may cover only one of them."""
    if len(attention) == prompt + response:
        return attention[:prompt], attention[prompt:]
    if 0 not in attention:
        return None, None
    if prompt != response and len(attention) in (prompt, response):
        return (attention, None) if len(attention) == prompt else (None, attention)
    raise InputError(
        f"`attention_mask` has {len(attention)} entries, "
        f"for a prompt of {prompt} ids and a response of {response}"
    )


def _prompt_padding(prompt: list[int], flags: list[int] | None, tokenizer: Tokenizer) -> _Padding:
    """Without flags, a prompt is padded if it starts with the pad or end token, or a negative id."""
    if flags is not None:
        return _flagged(flags, len(prompt), "prompt")
    if not prompt or not _may_pad(prompt[0], tokenizer):
        return _Padding()
    count = _run_length(prompt, prompt[0])
    if prompt[0] != tokenizer.special_id("bos_token"):
        return _Padding(left=count)
    if count > 1 and prompt[0] == tokenizer.special_id("pad_token"):
        raise InputError(
            f"the prompt starts with {count} of id {prompt[0]}, which is both the pad and the first token of "
            "a text; add an `attention_mask`, to tell which the model saw"
        )
    return _Padding()


def _response_padding(
    response: list[int],
    flags: list[int] | None,
    mask: list[int] | None,
    logprobs: list[float] | None,
    tokenizer: Tokenizer,
) -> _Padding:
    """Without flags, a response is padded if it ends in pads that were not sampled."""
    if flags is not None:
        return _flagged(flags, len(response), "response")
    if not response or not _may_pad(response[-1], tokenizer):
        return _Padding()
    count = _run_length(response[::-1], response[-1])
    if response[-1] < 0:
        return _Padding(right=count)
    # Lists that only leave out the end of the turn are a fault, and not padding.
    lacks_last_end = count == 1 and response[-1] == tokenizer.eos_id
    for unpadded in (mask, logprobs):
        if unpadded and 0 < len(response) - len(unpadded) <= count and not lacks_last_end:
            return _Padding(right=len(response) - len(unpadded))
    # The model may have sampled the first, to end its turn, or more if it was told to ignore the end.
    if mask and not mask[-1]:
        return _Padding(right=min(count, _run_length(mask[::-1], 0)))
    if logprobs and count > 1:
        return _Padding(right=min(count, _filler_length(logprobs)))
    first_was_sampled = (
        mask is not None or response[-1] == tokenizer.eos_id or bool(logprobs and logprobs[-1] < 0)
    )
    return _Padding(right=count - first_was_sampled)


def _filler_length(logprobs: Sequence[float]) -> int:
    """How many of the last entries are no log-probs: they are not negative, or they repeat one value."""
    repeated = logprobs[-1] if logprobs[-2:-1] == logprobs[-1:] else None
    return sum(1 for _ in takewhile(lambda value: value == repeated or not value < 0, reversed(logprobs)))


def _may_pad(token: int, tokenizer: Tokenizer) -> bool:
    is_control_zero = token == 0 and tokenizer.is_control(0)
    return token < 0 or is_control_zero or token in (tokenizer.special_id("pad_token"), tokenizer.eos_id)


def _flagged(flags: list[int], length: int, part: str) -> _Padding:
    if len(flags) != length:
        raise InputError(f"the {part} has {length} ids, and {len(flags)} entries that mark its padding")
    right = _run_length(flags[::-1], 0)
    padding = _Padding(_run_length(flags[: length - right], 0), right)
    if 0 in padding.strip(flags):
        raise InputError(
            f"the {part} has padding between its tokens. If those zeros mark observations, "
            "name the column `loss_mask`"
        )
    return padding


def _run_length(values: list[int], value: int) -> int:
    return sum(1 for _ in takewhile(value.__eq__, values))


def _flags(row: Mapping[str, Any], names: tuple[str, ...]) -> list[int] | None:
    entries = _numbers(row, names, float | bool)
    return None if entries is None else [int(bool(entry)) for entry in entries]


def _numbers(row: Mapping[str, Any], names: tuple[str, ...], kind: Any) -> Any:
    """The list in the first of these columns that the row has, or None."""
    try:
        return msgspec.convert(unpack(pick(row, names)), list[kind] | None, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"`{find(row, names)}` must be a list of numbers: {error}") from None
