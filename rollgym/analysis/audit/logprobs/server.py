"""An SGLang server as the reference, for a model that is too large to load here."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollgym.analysis.audit.logprobs.comparison import (
    GROUPS,
    IMPOSSIBLE,
    TOP,
    Chunk,
    Comparison,
    Floats,
    Reference,
    SampledToken,
    spans,
)
from rollgym.concurrency.background import block_on
from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.settings import Sampling
from rollgym.errors import InputError, ServerError
from rollgym.net import HttpClient, Retrier, parse_url, shown
from rollgym.policies.policy import Request
from rollgym.policies.precision import EPSILON, coarsest
from rollgym.policies.served import vocabulary
from rollgym.policies.served.asking import policy_key
from rollgym.policies.sglang import wire
from rollgym.policies.sglang.server import discover
from rollgym.policies.tokenizer import Tokenizer

# The server holds a row of logits for each position that one request scores.
_SPAN = 1024
#: How many of the likeliest tokens it is asked for at each position.
_LISTED = 64
#: How many of the groups of unlikely tokens stand for those that it does not list.
_UNLISTED_GROUPS = 10
_PATIENCE, _TIMEOUT, _CONCURRENCY = 30.0, 600.0, 16
#: The noise is measured on this many tokens after each of the first few prompts.
_CONTROL_TOKENS, _CONTROL_PROMPTS = 48, 3
#: A server's logits are not known, but the likeliest are about this large, and are rounded accordingly.
_TYPICAL_LOGIT = 16.0

#: A log-prob, its id, and no text.
_Entry = tuple[float | None, int, Any]


class _PromptMeta(msgspec.Struct):
    prompt_tokens: int
    input_token_logprobs: list[_Entry] = []
    input_top_logprobs: list[list[_Entry] | None] = []
    output_token_logprobs: list[_Entry] = []
    output_top_logprobs: list[list[_Entry]] = []
    output_token_ids_logprobs: list[list[_Entry]] = []


class _PromptReply(msgspec.Struct):
    meta_info: _PromptMeta


class _Scored(NamedTuple):
    """A token's log-prob, and those of the likeliest tokens in its place by id, in descending order."""

    logprob: float
    likeliest: dict[int, float]


class ServerReference(Reference):
    """`precision` is the sampler's. The server's own counts instead if it is coarser.

    A server has no float32 copy to compare with. Its noise is measured by having it generate a few tokens
    and then score them, which is what the audit does to a clean episode.
    """

    def __init__(self, address: str, precision: str | None) -> None:
        url = parse_url(address)
        # The user named this address, never a run folder, and it serves the policy's weights.
        self._http = HttpClient(timeout=_TIMEOUT, concurrency=_CONCURRENCY, **policy_key(None))
        self._retrier = Retrier(_PATIENCE)
        try:
            self._server = block_on(discover(self._http, url))
        except BaseException:
            self.close()
            raise
        self._config = vocabulary.model_config(self._server)
        #: What the server runs in, if it tells.
        self.own_precision = self._server.precision(self._config)
        noisiest = coarsest([precision, self.own_precision])
        shows_noise = noisiest != "float32" and self.own_precision in (None, noisiest)
        self.precision = noisiest if shows_noise else None
        self._controls: list[float] = []
        self._controlled_prompts = 0
        self._heeds_temperature = False

    def adopt_tokenizer(self, tokenizer: Tokenizer | None) -> Tokenizer:
        """Check that the tokenizer is the server's, or else load that. It must come before `compare`."""
        tokenizer = tokenizer or block_on(vocabulary.served_tokenizer(self._server))
        block_on(vocabulary.check_tokenizer(self._http, self._server, tokenizer))
        self.id_limit = vocabulary.embedding_rows(self._config) or tokenizer.size
        return tokenizer

    def can_score(self, length: int) -> bool:
        return self._server.window is None or self._server.window.room(length) > 0

    def compare(self, prompt: list[int], response: list[int], tokens: Sequence[SampledToken]) -> Comparison:
        return block_on(self._compare(prompt, response, tokens))

    def close(self) -> None:
        block_on(self._http.aclose())

    async def _compare(
        self, prompt: list[int], response: list[int], tokens: Sequence[SampledToken]
    ) -> Comparison:
        noise = await self._logit_noise(prompt)
        parts = []
        for span in spans(len(prompt), tokens, _SPAN):
            if span.tokens:
                parts.append(await self._compare_span(prompt + response, len(prompt), span, noise))
        return Comparison.joined(parts)

    async def _compare_span(self, ids: list[int], offset: int, span: Chunk, noise: float) -> Comparison:
        tokens = span.tokens
        first, last = tokens[0].position, tokens[-1].position
        scored = await self._score(ids[: offset + last + 1], offset + first)
        raw = [scored[token.position - first] for token in tokens]
        tempered = await gather_or_cancel(
            self._temper(token, found, ids, offset) for token, found in zip(tokens, raw, strict=True)
        )
        listed = [[*found.likeliest.values(), *[IMPOSSIBLE] * _LISTED][:_LISTED] for found in tempered]
        group_total, group_mean = _group_tail(np.array(listed), self.id_limit)
        return Comparison.of(
            tokens,
            expected=[found.logprob for found in tempered],
            raw=[found.logprob for found in raw],
            top=[row[:TOP] for row in listed],
            group_total=group_total,
            group_mean=group_mean,
            logit_noise=[noise / token.temperature for token in tokens],
        )

    async def _score(self, ids: list[int], start: int) -> list[_Scored]:
        """Each id from `start` on, at temperature 1: the server scores a prompt at no other."""
        # The first entry is always empty, so the request starts one earlier.
        meta = await self._ask(Request(ids, 0, Sampling(temperature=0)), logprob_start_len=start - 1)
        entries, tops = meta.input_token_logprobs[1:], meta.input_top_logprobs[1:]
        if [token for _, token, _ in entries] != ids[start:] or len(tops) != len(entries):
            raise ServerError(f"{shown(self._server.url)} did not score the ids that it was sent")
        pairs = zip(entries, tops, strict=True)
        return [_Scored(_by_id([entry])[entry[1]], _by_id(top or [])) for entry, top in pairs]

    async def _temper(self, token: SampledToken, raw: _Scored, ids: list[int], offset: int) -> _Scored:
        """The same at the token's temperature and under its constraint. That may take another request."""
        if token.temperature == 1 and not token.allowed:
            return raw
        if not token.allowed and self._tail_is_negligible(raw, token.temperature):
            return _renormalised(raw, token.temperature)
        context = ids[: offset + token.position]
        if token.allowed:
            logprobs, _ = await self._next(context, 1.0, token.allowed)
            return _renormalised(_Scored(logprobs[token.id], logprobs), token.temperature)
        await self._check_heeds_temperature(context)
        logprobs, likeliest = await self._next(context, token.temperature, (token.id,))
        return _Scored(logprobs[token.id], likeliest)

    def _tail_is_negligible(self, raw: _Scored, temperature: float) -> bool:
        """Whether the tokens that are not listed cannot matter at this temperature."""
        if temperature > 1:
            return False
        logprobs = np.array(list(raw.likeliest.values()))
        power = 1 / temperature
        tail = max(0.0, 1 - np.exp(logprobs).sum()) * np.exp((power - 1) * (logprobs[-1] - logprobs[0]))
        listed = np.exp(logprobs[0] + power * (logprobs - logprobs[0])).sum()
        return bool(tail / listed < max(1e-4, EPSILON[self.precision or "float32"] / 4))

    async def _next(
        self, context: list[int], temperature: float, candidates: tuple[int, ...]
    ) -> tuple[dict[int, float], dict[int, float]]:
        """The log-probs of the candidates for the next token, and those of the likeliest tokens."""
        meta = await self._ask(Request(context, 1, Sampling(temperature=temperature), candidates=candidates))
        if not (meta.output_token_ids_logprobs and meta.output_top_logprobs):
            raise ServerError(f"{shown(self._server.url)} gave no log-probs for the tokens asked about")
        return _by_id(meta.output_token_ids_logprobs[0]), _by_id(meta.output_top_logprobs[0])

    async def _check_heeds_temperature(self, context: list[int]) -> None:
        if self._heeds_temperature:
            return
        self._heeds_temperature = True  # the tokens of a span ask at once, and one answer serves them all
        gaps = []
        for temperature in (1.0, 0.5):
            _, likeliest = await self._next(context, temperature, (context[-1],))
            gaps.append(max(likeliest.values()) - min(likeliest.values()))
        if gaps[1] < 1.5 * gaps[0]:
            raise InputError(
                f"{shown(self._server.url)} reports log-probs at temperature 1 whatever it samples at; "
                "start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
            )

    async def _logit_noise(self, prompt: list[int]) -> float:
        if self.precision is None:
            return 0.0
        if self._controlled_prompts < _CONTROL_PROMPTS and self.can_score(len(prompt) + _CONTROL_TOKENS):
            self._controlled_prompts += 1
            self._controls += await self._control(prompt)
        # A deterministic server agrees with itself exactly, but not with the sampler.
        rounding = EPSILON[self.precision] * _TYPICAL_LOGIT / math.sqrt(6)
        return max(rounding, math.sqrt(np.mean(self._controls or 0.0)))

    async def _control(self, prompt: list[int]) -> list[float]:
        """For each token of a greedy reply, the variance of its logits between generating and scoring."""
        sampling = Sampling(temperature=0, extra={"ignore_eos": True})
        meta = await self._ask(Request(prompt, _CONTROL_TOKENS, sampling))
        reply = [token for _, token, _ in meta.output_token_logprobs]
        variances = []
        scored = await self._score(prompt + reply, len(prompt))
        for top, again in zip(meta.output_top_logprobs, scored, strict=False):
            generated = _by_id(top[:TOP])
            both = generated.keys() & again.likeliest.keys()
            if len(both) > 1:
                variances.append(float(np.var([generated[n] - again.likeliest[n] for n in both], ddof=1)))
        return variances

    async def _ask(self, request: Request, **fields: Any) -> _PromptMeta:
        url, extra = self._server.generate_url, {"top_logprobs_num": _LISTED, **fields}
        body = wire.request_body(request, (wire.stretch(request.ids),), [], extra, seeded=False)
        reply = await self._retrier.run(partial(self._http.send, url, body))
        if reply.status != 200:
            raise ServerError(self._http.explain(url, reply))
        try:
            meta = msgspec.json.decode(reply.body, type=_PromptReply).meta_info
        except msgspec.DecodeError as error:
            raise ServerError(f"{shown(url)}: the reply is not SGLang's: {error}") from None
        if meta.prompt_tokens != len(request.ids):
            raise ServerError(f"{shown(url)} read {meta.prompt_tokens} of {len(request.ids)} ids")
        return meta


def _by_id(entries: Sequence[_Entry]) -> dict[int, float]:
    """The server writes null for a log-prob that is not finite."""
    return {token: IMPOSSIBLE if logprob is None else logprob for logprob, token, _ in entries}


def _renormalised(raw: _Scored, temperature: float) -> _Scored:
    """At another temperature, if no token but those listed can be drawn."""
    total = float(np.logaddexp.reduce([logprob / temperature for logprob in raw.likeliest.values()]))
    ranked = sorted(raw.likeliest.items(), key=lambda entry: -entry[1])
    return _Scored(
        raw.logprob / temperature - total, {n: logprob / temperature - total for n, logprob in ranked}
    )


def _group_tail(listed: Floats, vocabulary_size: int) -> tuple[Floats, Floats]:
    """Group the tokens after the first `TOP` of each row. Returns log totals and mean log-probs.

    Those that are not listed are taken to fall off with a power of their rank, as steeply as gives them
    the probability that is left. Only the estimate of a wrong temperature depends on that.
    """
    groups = listed[:, TOP:].reshape(len(listed), GROUPS - _UNLISTED_GROUPS, -1)
    edges = np.geomspace(_LISTED, max(vocabulary_size, _LISTED + 1), _UNLISTED_GROUPS + 1)
    counts, ranks = np.diff(edges), np.sqrt(edges[:-1] * edges[1:])
    falls = -np.linspace(0, 8, 161)[:, None] * np.log(ranks / _LISTED)
    left = np.maximum(1 - np.exp(listed).sum(axis=1, keepdims=True), 1e-30)
    misfits = np.abs(listed[:, -1:] + np.log(np.exp(falls) @ counts) - np.log(left))
    unlisted = listed[:, -1:] + falls[misfits.argmin(axis=1)]
    totals = np.hstack([np.logaddexp.reduce(groups, axis=2), unlisted + np.log(counts)])
    means = np.hstack([groups.mean(axis=2), unlisted])
    return totals, np.where(totals > IMPOSSIBLE / 2, means, 0.0)
