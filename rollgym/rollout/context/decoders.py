"""The ways to draw a turn: freely, up to the next step, from a set of choices, or by beam search.

A server's grammars work on text, and may spell a marker in small pieces. So choices are drawn here, by
walking a trie of token ids with the model's log-probs for the tokens that may come next.
"""

import heapq
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from rollgym.core.choices import Trie
from rollgym.core.records import Turn
from rollgym.errors import InputError
from rollgym.policies.policy import Branch, Generation, Policy, Request, Sampling, WeightSpan
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer


class Drawn(NamedTuple):
    generation: Generation
    #: A beam's texts and log-probs, best first. The generation is the best.
    ranked: tuple[tuple[str, float], ...] = ()
    #: How many of the ids make up the next step, if the turn is to pause there.
    step_end: int | None = None


class Decoder(Protocol):
    async def __call__(self, policy: Policy, request: Request) -> Drawn: ...


_ABORTED = Drawn(Generation([], [], "abort"))


async def decode_freely(policy: Policy, request: Request) -> Drawn:
    return Drawn(await policy.generate(request))


@dataclass(frozen=True)
class StepDecoder:
    """Samples up to the next `separator`, for a search over steps."""

    tokenizer: Tokenizer
    separator: str

    async def __call__(self, policy: Policy, request: Request) -> Drawn:
        generation = await policy.generate(replace(request, stop=(*request.stop, self.separator)))
        step = find_stop(self.tokenizer, generation.ids[: request.max_tokens], [self.separator])
        return Drawn(generation, step_end=step.kept if step else None)


class Path(NamedTuple):
    ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    versions: tuple[str | None, ...] = ()

    def then(self, token: int, logprob: float, version: str | None) -> "Path":
        return Path((*self.ids, token), (*self.logprobs, logprob), (*self.versions, version))

    def generation(self) -> Generation:
        spans = (WeightSpan(version, n, n + 1) for n, version in enumerate(self.versions) if version)
        return Generation(list(self.ids), list(self.logprobs), "length", "raw", tuple(spans))


@dataclass(frozen=True)
class ChoiceDecoder:
    """Samples one of the choices. Its log-probs are tempered, and renormalised over the allowed tokens."""

    trie: Trie

    async def __call__(self, policy: Policy, request: Request) -> Drawn:
        path, draws = Path(), random.Random(request.seed)
        for _ in range(min(self.trie.depth, request.max_tokens)):
            allowed = self.trie.following(path.ids)
            if (found := await policy.next_logprobs(request, [Branch(path.ids, allowed)])) is None:
                return _ABORTED
            [(raw, version)] = found
            at, logprob = _draw(raw, request.sampling, draws.random())
            path = path.then(allowed[at], logprob, version)
        return Drawn(replace(path.generation(), logprob_kind="constrained"))


@dataclass(frozen=True)
class BeamDecoder:
    """Ranks choices by the model's own log-probs, so that one gains nothing by having few rivals."""

    tokenizer: Tokenizer
    trie: Trie
    width: int

    async def __call__(self, policy: Policy, request: Request) -> Drawn:
        beam = [Path()]
        for _ in range(min(self.trie.depth, request.max_tokens)):
            branches = [Branch(path.ids, self.trie.following(path.ids)) for path in beam]
            if (found := await policy.next_logprobs(request, branches)) is None:
                return _ABORTED
            totals = [sum(path.logprobs) for path in beam]
            extensions = (
                (-totals[parent] - logprob, parent, token, logprob)
                for parent, (branch, (raw, _)) in enumerate(zip(branches, found, strict=True))
                for token, logprob in zip(branch.candidates, raw, strict=True)
            )
            best = heapq.nsmallest(self.width, extensions)
            beam = [beam[at].then(token, logprob, found[at].version) for _, at, token, logprob in best]
        ranked = tuple((self.tokenizer.decode(path.ids), sum(path.logprobs)) for path in beam)
        return Drawn(beam[0].generation(), ranked)


@dataclass(frozen=True)
class Decoders:
    """Finds the decoder that a turn asks for. `free` draws a turn that names no choices."""

    tokenizer: Tokenizer
    tries: Mapping[str, Trie]
    free: Decoder = decode_freely

    def for_turn(self, turn: Turn) -> tuple[Decoder, int | None]:
        """The decoder, and the most tokens that the turn itself may take."""
        if turn.choices is None:
            return self.free, turn.max_tokens
        if turn.choices not in self.tries:
            raise InputError(f"a turn asks for the choices {turn.choices!r}, which `choices()` does not list")
        trie = self.tries[turn.choices]
        decoder = ChoiceDecoder(trie) if turn.beam is None else BeamDecoder(self.tokenizer, trie, turn.beam)
        return decoder, trie.depth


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
