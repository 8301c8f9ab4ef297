"""The bodies of /generate's requests and replies, across SGLang's versions."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec

from rollgym.core.settings import NEUTRAL_SAMPLING
from rollgym.errors import ServerError
from rollgym.net import Transient
from rollgym.policies.policy import Generation, LogprobKind, Request, WeightSpan, check_ids
from rollgym.policies.tokenizer import Tokenizer

MAX_STOPS = 32
#: Fields that change the distribution which the log-probs describe.
RESHAPING = frozenset(
    {"repetition_penalty", "frequency_penalty", "presence_penalty", "min_new_tokens", "logit_bias"}
    | {"regex", "ebnf", "json_schema", "structural_tag", "custom_logit_processor", "watermark"}
)
_PER_TOKEN = (
    "output_top_logprobs",
    "output_token_ids_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)
_NEUTRAL = NEUTRAL_SAMPLING | {"ignore_eos": False, "no_stop_trim": True, "skip_special_tokens": False}
# At about 14 bytes an id, under 1 GB. It matters only to a caller that never releases its keys.
_MOST_IDS = 64_000_000
# Below this, encoding afresh is as quick.
_FEWEST_IDS = 512


#: Stretches of ids without their brackets, which together encode as one flat list.
EncodedIds = tuple[msgspec.Raw, ...]


def stretch(ids: Sequence[int]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(ids)[1:-1])


class EncodedContexts:
    """Keeps each episode's last ids, with their JSON. A key may be given any ids at any time.

    The JSON stays in stretches, since a new copy of the whole on each turn would fragment the heap.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[list[int], EncodedIds]] = OrderedDict()
        self._count = 0

    def encode(self, key: str, ids: Sequence[int], limit: int) -> EncodedIds:
        """The JSON of `ids`, once they are known to be below `limit`."""
        known, encoded = self._take(key)
        added = ids[len(known) :]
        known += added  # in place, since comparing two lists is several times as fast as copying one
        if not encoded or known != ids:
            known = list(ids)
            check_ids(known, limit)
            encoded = (stretch(known),)
        elif added:
            check_ids(added, limit)
            encoded += (stretch(added),)
        if len(known) >= _FEWEST_IDS:
            self._keep(key, known, encoded)
        return encoded

    def release(self, key: str) -> None:
        self._take(key)

    def _take(self, key: str) -> tuple[list[int], EncodedIds]:
        known, encoded = self._kept.pop(key, ([], ()))
        self._count -= len(known)
        return known, encoded

    def _keep(self, key: str, ids: list[int], encoded: EncodedIds) -> None:
        self._kept[key] = ids, encoded
        self._count += len(ids)
        while self._count > _MOST_IDS:
            self._take(next(iter(self._kept)))


def stop_hints(stops: tuple[str, ...], tokenizer: Tokenizer) -> list[str]:
    """The stops, and a decoy that widens the server's window enough to see a tag spelled byte by byte.

    The server searches only as many tokens as its longest stop has when tokenised the usual way.
    """
    if not stops:
        return []
    longest = max(len(stop.encode()) for stop in stops)
    decoy = "~7^"
    while len(tokenizer.encode_text(decoy)) < max(longest, 12):
        decoy += "~7^"
    return [*stops[: MAX_STOPS - 1], decoy]


def request_body(
    request: Request, ids: EncodedIds, stops: list[str], extra: Mapping[str, Any], *, seeded: bool
) -> dict[str, Any]:
    """`ids` is the JSON of the request's ids."""
    sampling = request.sampling
    controlled = {
        "max_new_tokens": request.max_tokens,
        "temperature": sampling.effective_temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
    }
    body: dict[str, Any] = {**extra, "input_ids": ids, "return_logprob": True}
    body["sampling_params"] = _NEUTRAL | extra.get("sampling_params", {}) | sampling.extra | controlled
    own = sampling.extra.get("stop") or []
    own = [own] if isinstance(own, str) else own
    # The caller's stops are all sent: unlike ours, they are not checked again afterwards.
    if own or stops:
        body["sampling_params"]["stop"] = [*own, *stops[: max(0, MAX_STOPS - len(own))]]
    if request.end_ids:
        own_ids = body["sampling_params"].get("stop_token_ids") or ()
        body["sampling_params"]["stop_token_ids"] = [*own_ids, *request.end_ids]
    if request.json_schema is not None:
        body["sampling_params"]["json_schema"] = msgspec.json.encode(request.json_schema).decode()
    if request.candidates:
        body["token_ids_logprob"] = request.candidates
    if seeded:
        body["sampling_params"]["sampling_seed"] = request.seed
    return body


class _Finish(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    matched: Any = None
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    # Ids are taken from here, so that each has its log-prob.
    output_token_logprobs: list[tuple[float | None, int, Any]] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    weight_version: str | None = None
    weight_versions: tuple[WeightSpan, ...] | None = None


class _Reply(msgspec.Struct):
    meta_info: dict[str, Any]


_REPLY = msgspec.json.Decoder(_Reply)


def with_candidates(generation: Generation, candidates: tuple[int, ...]) -> Generation:
    """Puts the log-probs that `token_ids_logprob` asked for in the order of `candidates`."""
    if (positions := generation.per_token.pop("output_token_ids_logprobs", None)) is not None:
        found = [{token: logprob for logprob, token, _ in entries or ()} for entries in positions]
        if any(logprobs.get(token) is None for logprobs in found for token in candidates):
            raise Transient("the reply has no finite log-prob for a token that was asked about")
        generation.per_token["candidates"] = [[logprobs[token] for token in candidates] for logprobs in found]
    return generation


@lru_cache(1 << 19)
def _shared(token: int) -> int:
    """One object for each id, where decoding makes one of 32 bytes for each time that it is sampled."""
    return token


def parse_reply(body: bytes, sent: int, kind: LogprobKind) -> Generation:
    """Read the 200 reply to a request of `sent` ids."""
    try:
        raw = _REPLY.decode(body).meta_info
        meta = msgspec.convert(raw, _Meta)
    except msgspec.ValidationError as error:
        raise ServerError(f"the reply is not SGLang's: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Transient(f"the reply is broken: {error}") from None
    reason, entries = meta.finish_reason, meta.output_token_logprobs or []
    if reason.type == "abort" and reason.status_code:
        retry = reason.status_code == 429 or reason.status_code >= 500
        raise (Transient if retry else ServerError)(f"aborted with {reason.status_code}: {reason.message}")
    if not entries and reason.type != "abort" and (reason.type == "stop" or meta.completion_tokens != 0):
        raise ServerError(
            "the reply has no `meta_info.output_token_logprobs`, though return_logprob was sent"
        )
    if entries and meta.prompt_tokens is not None and meta.prompt_tokens < sent:
        # --allow-auto-truncate cut the prompt, so these tokens follow something else than we sent.
        return Generation([], [], "length", kind)
    logprobs = [logprob for logprob, _, _ in entries if logprob is not None]
    if reason.matched == "NaN happened" or len(logprobs) < len(entries) or not math.isfinite(sum(logprobs)):
        raise Transient("the model produced NaN")
    if (
        reason.type != "abort"
        and meta.completion_tokens is not None
        and meta.completion_tokens > len(entries)
    ):
        raise Transient(f"the reply has {len(entries)} log-probs for {meta.completion_tokens} tokens")
    versions = meta.weight_versions
    if versions is None:
        versions = (WeightSpan(meta.weight_version, 0, len(entries)),) if meta.weight_version else ()
    raw.pop("output_token_logprobs", None)
    per_token = {name: raw.pop(name) for name in _PER_TOKEN if len(raw.get(name) or ()) == len(entries) > 0}
    on_token = reason.type == "stop" and not isinstance(reason.matched, str)
    ids = [_shared(token) for _, token, _ in entries]
    return Generation(
        ids,
        logprobs,
        "eos" if on_token else reason.type,
        kind,
        versions,
        raw,
        per_token,
        cached_tokens=meta.cached_tokens,
    )
