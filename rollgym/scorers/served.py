"""Reward models on an SGLang server. It reads only a sequence's end, so each step is a request."""

import asyncio
import os
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec

from rollgym.errors import InputError, ServerError, TooLong, Unavailable
from rollgym.net import HttpClient, Retrier, Transient, parse_url, shown
from rollgym.policies import refusals
from rollgym.policies.policy import Branch, Request
from rollgym.policies.served.asking import ask, route
from rollgym.policies.served.fleet import parse_urls
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.policies.sglang.server import PROMPT_MARGIN
from rollgym.policies.tokenizer import Tokenizer
from rollgym.scorers.encoding import Backend, Input, ScorerModel, labels_of, load_tokenizer

_TIMEOUT = 600.0
_MOST_LABELS = 16
_KEY = "ROLLGYM_SCORER_API_KEY"


def _key() -> str:
    return os.environ.get(_KEY, "").strip()


def _new_client() -> HttpClient:
    return HttpClient(timeout=_TIMEOUT, api_key=_key(), key_name=_KEY)


class CandidatesBackend(Backend):
    """A generating server, asked for the log-probs of the candidate tokens."""

    def __init__(self, urls: str, patience: float) -> None:
        self._urls = parse_urls(urls)
        self._policy = SGLangPolicy(urls, api_key=_key(), patience=patience)

    async def start(self, tokenizer: Any) -> ScorerModel:
        async with aclosing(_new_client()) as http:  # so that a refused key is called by its own name
            for url in self._urls:
                await ask(http, url, "get_model_info", "model_info")
        given = tokenizer and await asyncio.to_thread(Tokenizer.load, tokenizer)
        source = (await self._policy.start(given)).source
        room = self._policy.room(0)
        return ScorerModel(self._policy.model, source, room and room - PROMPT_MARGIN, None)

    async def read(self, given: Input, candidates: tuple[int, ...]) -> list[list[float]]:
        key, rows = os.urandom(8).hex(), []
        try:
            # In order, so that each request finds the one before it in the server's cache.
            for at in given.positions:
                request = Request(given.ids[: at + 1], 1, key=key)
                if (found := await self._policy.next_logprobs(request, [Branch((), candidates)])) is None:
                    if self._policy.room(at + 1) == 0:
                        raise TooLong(f"the scorer's server does not take {at + 1} tokens")
                    raise Unavailable("the scorer's server aborted the request")
                rows.append(list(found[0].logprobs))
        finally:
            self._policy.release(key)
        return rows

    async def aclose(self) -> None:
        await self._policy.aclose()


class _Classified(msgspec.Struct):
    embedding: list[float | None]


class ClassifyBackend(Backend):
    """A server started with --is-embedding, whose /classify gives a head's raw outputs."""

    def __init__(self, url: str, patience: float) -> None:
        self._url, self._retrier = parse_url(url), Retrier(patience)
        self._http = _new_client()

    async def start(self, tokenizer: Any) -> ScorerModel:
        about = await ask(self._http, self._url, "get_model_info", "model_info")
        info = await ask(self._http, self._url, "get_server_info", "server_info")
        if not (name := about.get("model_path")):
            raise InputError(
                f"{shown(self._url)} does not say which model it serves. Is it an SGLang server?"
            )
        if about.get("is_generation"):
            raise InputError(f"{shown(self._url)} generates; for /classify, start it with --is-embedding")
        source = await asyncio.to_thread(load_tokenizer, tokenizer or about.get("tokenizer_path") or name)
        config = await asyncio.to_thread(_config_of, name)
        self._labels = config and labels_of(config)
        self._id_limit = getattr(config, "vocab_size", None) or len(source)
        await self.read(Input([source.eos_token_id or 0], [0]), ())
        limit = info.get("max_req_input_len")
        return ScorerModel(name, source, limit and limit - 1, self._labels)

    async def read(self, given: Input, candidates: tuple[int, ...]) -> list[list[float]]:
        Request(given.ids, 1).check_ids(self._id_limit)
        return [
            await self._retrier.run(partial(self._classify, given.ids[: at + 1])) for at in given.positions
        ]

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _classify(self, ids: list[int]) -> list[float]:
        url = route(self._url, "classify")
        reply = await refusals.post(self._http, url, {"input_ids": ids})
        if reply.status != 200:
            cause, refusal = refusals.Refusal.of(*reply).cause, self._http.explain(url, reply)
            if cause is refusals.RefusalCause.CONTEXT_FULL:
                raise TooLong(refusal)
            raise ServerError(
                f"{refusal}. Its key comes from {_KEY}." if cause is refusals.RefusalCause.KEY else refusal
            )
        try:
            outputs = msgspec.json.decode(reply.body, type=_Classified).embedding
        except msgspec.DecodeError as error:
            raise Transient(f"{shown(url)}: the reply is broken: {error}") from None
        if not 0 < len(outputs) <= len(self._labels or range(_MOST_LABELS)):
            raise ServerError(
                f"{shown(url)} gave {len(outputs)} numbers, which is a hidden state and no score. "
                "SGLang needs its own implementation of the model, without --model-impl transformers."
            )
        return [float("nan") if output is None else output for output in outputs]


def _config_of(name: str) -> Any:
    from transformers import AutoConfig

    with suppress(OSError, ValueError):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    return None
