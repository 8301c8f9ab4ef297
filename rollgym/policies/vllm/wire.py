"""The bodies of the requests and replies of vLLM's /v1/completions."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollgym.core.settings import NEUTRAL_SAMPLING
from rollgym.errors import InputError, ServerError
from rollgym.net import Transient
from rollgym.policies.policy import Generation, LogprobKind, Request, WeightSpan

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
_MOST_STOPS = 4
#: vLLM writes this for a log-prob of minus infinity.
_CLAMPED = -9999.0
_HIGHEST_LOGPROB = 1e-3
#: A grammar masks the logits before the sampler has them, so it changes even raw log-probs.
_GRAMMARS = frozenset({"structured_outputs", "response_format"})
_PROCESSORS = frozenset(
    {"min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
    | {"min_tokens", "logit_bias", "allowed_token_ids"}
)
_ALLOWED = _GRAMMARS | _PROCESSORS | {"ignore_eos", "stop_token_ids", "priority", "cache_salt", "vllm_xargs"}


def check_extra(names: Iterable[str]) -> None:
    """vLLM ignores a field that it does not know, so only known ones may be added."""
    if refused := sorted(set(names) - _ALLOWED):
        raise InputError(f"for vLLM, `extra` takes {', '.join(sorted(_ALLOWED))}; not {', '.join(refused)}")


def request_body(request: Request, model: str, extra: Mapping[str, Any]) -> dict[str, Any]:
    sampling = request.sampling
    body = {
        **NEUTRAL_SAMPLING,
        **extra,
        **sampling.extra,
        "model": model,
        "prompt": request.ids,
        "max_tokens": request.max_tokens,
        "temperature": sampling.effective_temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
        # Stops are matched in the text, which must therefore spell special tokens as we do.
        "stop": request.stop[:_MOST_STOPS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    if request.end_ids:
        body["stop_token_ids"] = [*(body.get("stop_token_ids") or ()), *request.end_ids]
    if request.json_schema is not None:
        body["structured_outputs"] = {"json": request.json_schema}
    if request.seed_required:
        body["seed"] = request.seed
    return body


def logprob_kind(request: Request, extra: Mapping[str, Any], mode: LogprobsMode) -> LogprobKind:
    sampling = request.sampling
    names = {*extra, *sampling.extra}
    if names & _GRAMMARS or request.json_schema is not None:
        return "constrained"
    if mode == "raw_logprobs":
        return "raw"
    if names & _PROCESSORS:
        return "constrained"
    if not sampling.effective_temperature:
        return "raw"
    return "constrained" if sampling.top_p < 1 or sampling.top_k else "tempered"


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]


class _VLLMChoice(msgspec.Struct):
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: tuple[WeightSpan, ...] | None = None


class _VLLMReply(msgspec.Struct):
    choices: tuple[_VLLMChoice]
    usage: dict[str, Any] | None = None


_REPLY = msgspec.json.Decoder(_VLLMReply)


def parse_reply(body: bytes, sent: list[int], kind: LogprobKind) -> Generation:
    """Read the 200 reply to a request with the prompt `sent`."""
    try:
        reply = _REPLY.decode(body)
    except msgspec.ValidationError as error:
        raise ServerError(f"the reply is not vLLM's: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Transient(f"the reply is broken: {error}") from None
    [choice] = reply.choices
    finish = _finish(choice)
    if finish == "abort" and not choice.token_ids:
        return Generation([], [], "abort", kind)
    if choice.token_ids is None or choice.logprobs is None:
        raise ServerError("the reply lacks `token_ids` or `logprobs`; this vLLM ignores return_token_ids")
    if choice.prompt_token_ids != sent:
        raise ServerError("the model was given other ids than the prompt that was sent")
    ids, given = choice.token_ids, choice.logprobs.token_logprobs
    logprobs = [logprob for logprob in given if logprob is not None and logprob > _CLAMPED]
    if not len(ids) == len(given) == len(logprobs) or (not ids and finish != "length"):
        raise Transient(f"the reply has {len(logprobs)} finite log-probs for {len(ids)} tokens")
    if max(logprobs, default=0) > _HIGHEST_LOGPROB:
        raise ServerError("the server returns logits; start it with --logprobs-mode raw_logprobs")
    usage = reply.usage or {}
    generation = Generation(ids, logprobs, finish, kind, choice.weight_versions or (), usage)
    match usage.get("prompt_tokens_details"):  # only with --enable-prompt-tokens-details
        case {"cached_tokens": int(cached)}:
            return replace(generation, cached_tokens=cached)
    return generation


def _finish(choice: _VLLMChoice) -> Literal["stop", "eos", "length", "abort"]:
    match choice.finish_reason:
        case "stop":
            return "stop" if isinstance(choice.stop_reason, str) else "eos"
        case "length":
            return "length"
        case "abort":
            return "abort"
    raise Transient(f"the reply ended with the finish_reason {choice.finish_reason!r:.40}")
