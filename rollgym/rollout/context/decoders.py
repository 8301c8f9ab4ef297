"""Samples or ranks a turn's choices, from the model's log-probs for the tokens that may come next.

A server's grammars work on text, and may spell a marker in small pieces. These walk a trie of token ids.
"""

import heapq
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rollgym.core.choices import Trie
from rollgym.policies.policy import Branch, Generation, Policy, Request, Sampling, WeightSpan

_ABORTED = Generation([], [], "abort")


class Path(NamedTuple):
    ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    versions: tuple[str | None, ...] = ()

    def then(self, token: int, logprob: float, version: str | None) -> "Path":
        return Path((*self.ids, token), (*self.logprobs, logprob), (*self.versions, version))

    def generation(self) -> Generation:
        spans = (WeightSpan(version, n, n + 1) for n, version in enumerate(self.versions) if version)
        return Generation(list(self.ids), list(self.logprobs), "length", "raw", tuple(spans))


async def sample(policy: Policy, request: Request, trie: Trie) -> Generation:
    """The log-probs are tempered and renormalised over the allowed tokens. An abort keeps nothing."""
    path, draws = Path(), random.Random(request.seed)
    for _ in range(min(trie.depth, request.max_tokens)):
        allowed = trie.following(path.ids)
        if (found := await policy.next_logprobs(request, [Branch(path.ids, allowed)])) is None:
            return _ABORTED
        [(raw, version)] = found
        at, logprob = _draw(raw, request.sampling, draws.random())
        path = path.then(allowed[at], logprob, version)
    return replace(path.generation(), logprob_kind="constrained")


async def rank(policy: Policy, request: Request, trie: Trie, width: int) -> tuple[Generation, list[Path]]:
    """Beam search by the model's own log-probs, so that a choice gains nothing by having few rivals."""
    beam = [Path()]
    for _ in range(min(trie.depth, request.max_tokens)):
        branches = [Branch(path.ids, trie.following(path.ids)) for path in beam]
        if (found := await policy.next_logprobs(request, branches)) is None:
            return _ABORTED, []
        totals = [sum(path.logprobs) for path in beam]
        extensions = (
            (-totals[parent] - logprob, parent, token, logprob)
            for parent, (branch, (raw, _)) in enumerate(zip(branches, found, strict=True))
            for token, logprob in zip(branch.candidates, raw, strict=True)
        )
        best = heapq.nsmallest(width, extensions)
        beam = [beam[at].then(token, logprob, found[at].version) for _, at, token, logprob in best]
    return beam[0].generation(), beam


def _draw(raw: Sequence[float], sampling: Sampling, uniform: float) -> tuple[int, float]:
    temperature = sampling.effective_temperature
    logits = np.array(raw) / (temperature or 1.0)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    order = np.argsort(-logprobs, kind="stable")[: sampling.top_k if temperature else 1]
    bounds = np.exp(logprobs[order]).cumsum()
    nucleus = bounds[: bounds.searchsorted(sampling.top_p * bounds[-1]) + 1]
    at = int(order[nucleus.searchsorted(uniform * nucleus[-1], side="right")])
    return at, float(logprobs[at])
