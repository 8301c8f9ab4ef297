"""The ways to draw a turn: freely, up to the next step, by a grammar, from some choices, or by beam search.

A server's grammars work on text, and may spell a marker in small pieces. So choices are drawn here, by
walking a trie of token ids with the model's log-probs for the tokens that may come next.
"""

import random
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollgym.core.choices import Choices, Trie
from rollgym.core.records import Turn
from rollgym.core.settings import Sampling
from rollgym.errors import InputError
from rollgym.policies.policy import Branch, Generation, Policy, Request, WeightSpan
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer

Scores = NDArray[np.float64]


class Drawn(NamedTuple):
    generation: Generation
    #: A beam's texts and log-probs, best first. The generation is the best, or a group member's own.
    ranked: tuple[tuple[str, float], ...] = ()
    #: How many of the ids make up the next step, if the turn is to pause there.
    step_end: int | None = None


class Decoder(Protocol):
    async def __call__(self, policy: Policy, request: Request) -> Drawn: ...


ABORTED = Drawn(Generation([], [], "abort"))
#: Leaves the episode before the turn, to go on from there later.
PAUSED = Drawn(Generation([], [], "abort"), step_end=0)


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


@dataclass(frozen=True)
class GrammarDecoder:
    """Samples JSON that fits a schema, by the server's own grammar."""

    schema: dict[str, Any]

    async def __call__(self, policy: Policy, request: Request) -> Drawn:
        generation = await policy.generate(replace(request, json_schema=self.schema))
        # A grammar cannot be taken up half-way, so an aborted turn starts over.
        return ABORTED if generation.finish == "abort" else Drawn(generation)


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
                return ABORTED
            [(raw, version)] = found
            at, logprob = _draw(raw, request.sampling, draws.random())
            path = path.then(allowed[at], logprob, version)
        return Drawn(replace(path.generation(), logprob_kind="constrained"))


@dataclass(frozen=True)
class BeamDecoder:
    """Gives the best choice that a beam finds, and the ranking of the whole beam."""

    tokenizer: Tokenizer
    trie: Trie
    width: int

    async def __call__(self, policy: Policy, request: Request) -> Drawn:
        if (beam := await beam_search(policy, request, self.trie, self.width)) is None:
            return ABORTED
        return Drawn(beam[0].generation(), ranking_of(beam, self.tokenizer))


@dataclass(frozen=True)
class Decoders:
    """Finds the decoder that a turn asks for.

    `free` draws a turn that names no choices. `choose`, if it is set, draws every turn that names some.
    """

    tokenizer: Tokenizer
    tries: Mapping[str, Trie]
    free: Decoder = decode_freely
    choose: Callable[[Trie, Policy, Request], Coroutine[Any, Any, Drawn]] | None = None

    def for_turn(self, turn: Turn) -> tuple[Decoder, int | None]:
        """The decoder, and the most tokens that the turn itself may take."""
        if turn.choices is None:
            return self.free, turn.max_tokens
        if turn.choices not in self.tries:
            raise InputError(f"a turn asks for the choices {turn.choices!r}, which `choices()` does not list")
        trie = self.tries[turn.choices]
        if self.choose:
            return partial(self.choose, trie), trie.depth
        decoder = ChoiceDecoder(trie) if turn.beam is None else BeamDecoder(self.tokenizer, trie, turn.beam)
        return decoder, trie.depth


def ranking_of(paths: Sequence[Path], tokenizer: Tokenizer) -> tuple[tuple[str, float], ...]:
    return tuple((tokenizer.decode(path.ids), sum(path.logprobs)) for path in paths)


async def beam_search(policy: Policy, request: Request, trie: Trie, width: int) -> list[Path] | None:
    """The likeliest choices that a beam finds, best first. None after an abort.

    It ranks by the model's own log-probs, so that a choice gains nothing by having few rivals.
    """
    return await _search(policy, request, trie, width, lambda path, raw: sum(path.logprobs) + raw)


async def sample_without_replacement(
    policy: Policy, request: Request, trie: Trie, count: int
) -> list[Path] | None:
    """Different choices, as if `ChoiceDecoder` drew until it had `count`. The likeliest comes first.

    This is stochastic beam search (Kool et al., 2019). Each choice arrives after a random wait whose rate is
    its probability, and the first to arrive are the sample. A prefix arrives with its first choice, so a
    beam over prefixes finds them. The paths hold the model's own log-probs, as a beam's do.
    """
    draws = np.random.default_rng(request.seed)
    #: For each prefix that was extended: its tokens, their paths' log-probs, and their log arrival times.
    children: dict[tuple[int, ...], tuple[tuple[int, ...], Scores, Scores]] = {}

    def earliness(path: Path, raw: Scores) -> Scores:
        logprob, arrival = 0.0, -np.inf
        if path.ids:
            tokens, their_logprobs, their_arrivals = children[path.ids[:-1]]
            at = tokens.index(path.ids[-1])
            logprob, arrival = their_logprobs[at], their_arrivals[at]
        logprobs = logprob + _normalised(raw / request.sampling.effective_temperature)
        waits = -draws.gumbel(logprobs)
        # Shifted, so that the first child arrives just when its parent does.
        with np.errstate(divide="ignore"):
            delays = waits + np.log(-np.expm1(waits.min() - waits))
        arrivals: Scores = np.logaddexp(arrival, delays)
        children[path.ids] = trie.following(path.ids), logprobs, arrivals
        return -arrivals

    paths = await _search(policy, request, trie, count, earliness)
    return paths and sorted(paths, key=lambda path: -sum(path.logprobs))


async def _search(
    policy: Policy, request: Request, trie: Trie, width: int, score: Callable[[Path, Scores], Scores]
) -> list[Path] | None:
    """Keep the `width` best prefixes at each level. `score` rates a path's extensions by their log-probs."""
    beam = [Path()]
    for _ in range(min(trie.depth, request.max_tokens)):
        branches = [Branch(path.ids, trie.following(path.ids)) for path in beam]
        if (found := await policy.next_logprobs(request, branches)) is None:
            return None
        scores = [score(path, np.array(raw)) for path, (raw, _) in zip(beam, found, strict=True)]
        starts = np.cumsum([0, *map(len, scores)])
        best = np.argsort(-np.concatenate(scores), kind="stable")[:width]
        parents = starts.searchsorted(best, side="right") - 1
        beam = [
            beam[parent].then(
                branches[parent].candidates[at], found[parent].logprobs[at], found[parent].version
            )
            for parent, at in zip(parents.tolist(), (best - starts[parents]).tolist(), strict=True)
        ]
    return beam


def _normalised(logits: Scores) -> Scores:
    shifted = logits - logits.max()
    logprobs: Scores = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def _draw(raw: Sequence[float], sampling: Sampling, uniform: float) -> tuple[int, float]:
    temperature = sampling.effective_temperature
    logprobs = _normalised(np.array(raw) / (temperature or 1.0))
    order = np.argsort(-logprobs, kind="stable")[: sampling.top_k if temperature else 1]
    bounds = np.exp(logprobs[order]).cumsum()
    nucleus = bounds[: bounds.searchsorted(sampling.top_p * bounds[-1]) + 1]
    at = int(order[nucleus.searchsorted(uniform * nucleus[-1], side="right")])
    return at, float(logprobs[at])


def marker_ids(tokenizer: Tokenizer, markers: Sequence[str]) -> list[int]:
    """The id of each marker. Refuses a tokenizer that lacks one."""
    ids = [tokenizer.single_id(marker) for marker in markers]
    if missing := [marker for marker, token in zip(markers, ids, strict=True) if token is None]:
        raise InputError(
            f"the tokenizer {tokenizer.name!r} has no single token for {', '.join(missing[:3])}"
            f"{f' and {len(missing) - 3} more' * (len(missing) > 3)}. To add semantic IDs to a model, run "
            "`rollgym add-sids MODEL --catalog FILE --out DIR`, or call rollgym.add_sid_tokens."
        )
    found = [token for token in ids if token is not None]
    if (decoded := tokenizer.decode(found[:2])) != (joined := "".join(markers[:2])):
        raise InputError(f"the tokenizer {tokenizer.name!r} decodes {joined!r} as {decoded!r}")
    return found


def compile_choices(tokenizer: Tokenizer, choices: Mapping[str, Choices]) -> dict[str, Trie]:
    return {
        name: Trie(np.array(marker_ids(tokenizer, markers), np.int32)[table])
        for name, (markers, table) in choices.items()
    }
