"""What the engine asks of a model, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.settings import Sampling
from rollgym.errors import InputError, ServerError
from rollgym.policies.tokenizer import Tokenizer

#: raw: at temperature 1. tempered: after temperature, before top-k and top-p.
#: constrained: after a mask or penalty too. none: no model was run.
LogprobKind = Literal["raw", "tempered", "constrained", "none"]


class Request(Struct, frozen=True):
    """What the engine asks of a policy: to continue `ids` by at most `max_tokens` tokens.

    A turn usually takes one request. After an abort or a pause, another continues the same turn.
    """

    #: The whole context: the prompt, and all that was sampled and observed since. The model must read exactly
    #: these ids. The list is the policy's to keep, unless it `borrows_ids`.
    ids: list[int]
    #: The most ids to return.
    max_tokens: int
    #: How to sample. Use its `effective_temperature`, where 0 is greedy, and then its `top_k` and `top_p`.
    sampling: Sampling = Sampling()
    #: Texts after which sampling may stop. They are only a hint, since the engine cuts at them itself.
    stop: tuple[str, ...] = ()
    #: The same for all of an episode's requests, and different from every other episode's.
    key: str = ""
    #: The seed for this request's draws. Each of an episode's requests has its own.
    seed: int = 0
    #: The task's source and id.
    task: tuple[str, str] = ("", "")
    #: The turn's number, from 0.
    turn: int = 0
    #: Ids whose log-probs are wanted as the next token. The reply's `per_token["candidates"]` holds a list of
    #: them, in this order, for each position. Only a policy that `scores_candidates` is given any.
    candidates: tuple[int, ...] = ()
    #: Whether the user gave the seed. Otherwise a policy may ignore `seed`.
    seed_required: bool = False
    #: Ids that end the turn, as the tokenizer's EOS does. They come from the chat template, and the model's
    #: config may not list them.
    end_ids: tuple[int, ...] = ()
    #: What the reply must fit. Only a policy that `has_grammar` is given one.
    json_schema: dict[str, Any] | None = None

    def check_ids(self, limit: int) -> None:
        """Raise `InputError` if the prompt is empty, or an id is outside a vocabulary of size `limit`.

        An id beyond the embedding would take down an SGLang server, or a CUDA context.
        """
        check_ids(self.ids, limit)
        if self.candidates:
            check_ids(self.candidates, limit)


def check_ids(ids: Sequence[int], limit: int) -> None:
    if not ids:
        raise InputError("the prompt is empty")
    for extreme in (max(ids), min(ids)):
        if not 0 <= extreme < limit:
            raise InputError(f"id {extreme} is not among the model's {limit}; is the tokenizer this model's?")


class WeightSpan(Struct, frozen=True):
    version: str
    start: int
    end: int


class Generation(Struct, frozen=True):
    """A policy's reply to a `Request`: the sampled ids and their log-probs.

    The engine keeps the ids up to the first stop tag or end-of-turn token, and drops the rest.
    """

    #: The new ids as they were sampled, with the stop tag or end-of-turn token kept. Never tokenise text to
    #: get them.
    ids: list[int]
    #: The natural logarithm of each id's probability.
    logprobs: list[float]
    #: Why sampling ended: at one of the request's stops, at an end-of-turn token, at a limit, or by an abort.
    #: "length" with fewer ids than were asked for says that the context is full, unless it is `capped`.
    #: Only "length" and "abort" may come with no ids.
    finish: Literal["stop", "eos", "length", "abort"]
    #: Where the log-probs were taken. "tempered" is after the temperature and before top-k and top-p. "raw"
    #: is at temperature 1, as greedy decoding must report them. "constrained" is after a mask or a penalty
    #: too, and "none" says that no model was run.
    logprob_kind: LogprobKind = "tempered"
    #: Which weights sampled which of `ids`, as spans with a `version`, a `start` and an `end`.
    weight_versions: tuple[WeightSpan, ...] = ()
    #: The server's other data about the reply, as JSON values.
    meta: dict[str, Any] = {}
    #: The server's data with an entry for each id, which is cut with the ids.
    per_token: dict[str, list[Any]] = {}
    #: Whether the server's own limit on new tokens, which is below `max_tokens`, ended the reply.
    capped: bool = False
    #: How many of the request's ids the server found in its cache, if it says. The scheduler reads it.
    cached_tokens: int | None = None

    def __post_init__(self) -> None:
        if any(len(values) != len(self.ids) for values in (self.logprobs, *self.per_token.values())):
            raise ValueError(
                f"a generation of {len(self.ids)} ids needs as many log-probs and per-token values"
            )
        if not self.ids and self.finish in ("stop", "eos"):
            raise ValueError("a generation that stopped must hold the token that it stopped on")


class Branch(NamedTuple):
    """Some ids to put after a request's, and the tokens to ask about after those."""

    ids: tuple[int, ...]
    candidates: tuple[int, ...]


class Lookahead(NamedTuple):
    """The raw log-probs of a branch's candidates, and the version of the weights that gave them."""

    logprobs: Sequence[float]
    version: str | None


class Policy(ABC):
    """The base class for a model that plays. Write `generate`; everything else has a default.

    An engine calls `start` when it opens, `generate` for each turn, `release` after each episode, and
    `aclose` when it closes, even if `start` failed. Many episodes share one policy and one event loop, so no
    method may block. This policy draws every token with the same probability:

        import math
        import random

        from rollgym import Generation, Policy


        class Uniform(Policy):
            model = "uniform"

            async def start(self, tokenizer):
                self.tokenizer = await super().start(tokenizer)
                return self.tokenizer

            async def generate(self, request):
                draws, size = random.Random(request.seed), self.tokenizer.size
                ids, finish = [], "length"
                while len(ids) < request.max_tokens and finish == "length":
                    ids.append(draws.randrange(size))
                    if ids[-1] in (self.tokenizer.eos_id, *request.end_ids):
                        finish = "eos"
                return Generation(ids, [-math.log(size)] * len(ids), finish)

    Play it with `Engine(Uniform(), env, tokenizer=MODEL)`, or `--policy file.py:Uniform --tokenizer MODEL`.
    A class that is named so is made without arguments. If it needs some, name an instance.
    """

    #: Names the model in a run's settings. Set by `start` at the latest.
    model: str = ""
    #: What the model runs in: "float32", "bfloat16" or "float16". A run records it for the audit.
    #: None if that is unknown, or if the model is quantised.
    precision: str | None = None
    #: How many episodes at once keep this policy busy. It is the default of the setting `concurrency`.
    concurrency: int = 64
    #: Whether a request's seed decides what is sampled. If not, a user who gives a seed is warned.
    seeded: bool = True
    #: Whether `generate` heeds `Request.candidates`, which constrained turns and beams need.
    scores_candidates: bool = False
    #: Whether `generate` heeds `Request.json_schema`, and then marks its log-probs as constrained.
    has_grammar: bool = False
    #: Whether it never changes `Request.ids`, and never reads it once it has answered. The engine then
    #: lends it the episode's own list, which saves copying a long context on each turn.
    borrows_ids: bool = False

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        """Get ready, and return the tokenizer to play with. By default, that is the one given.

        `tokenizer` is loaded from the setting of that name, and is None without it. It has `size`, `eos_id`,
        `decode(ids)`, and the transformers tokenizer as `source`. Raise `InputError` if it is not the
        model's, or if the model cannot be used.
        """
        if tokenizer is None:
            raise InputError(f"{type(self).__name__} has no tokenizer of its own; name one")
        return tokenizer

    @abstractmethod
    async def generate(self, request: Request) -> Generation:
        """Sample a continuation of `request.ids`. It may be cancelled, and should then stop its work.

        Raise `Unavailable` in an outage, after any retries of your own, and `Refused` for a request that no
        further try would mend. Both fail only this episode. `ServerError` stops the run, and any other
        exception is a bug, which `on_error` handles. A full context is no error, but the finish "length".
        """

    async def next_logprobs(self, request: Request, branches: Sequence[Branch]) -> list[Lookahead] | None:
        """For each branch, give the log-probs of its candidates as the token after the branch's ids.

        The branches are all equally long. The result is None if the request was aborted.
        """
        asked = (
            replace(request, ids=[*request.ids, *ids], candidates=candidates, **_ONE_RAW_TOKEN)
            for ids, candidates in branches
        )
        generations = await gather_or_cancel(map(self.generate, asked))
        if not all(generation.ids for generation in generations):
            return None
        return list(map(_lookahead, generations))

    def depends_on(self) -> Mapping[str, Any]:
        """What decides the replies of the started policy, beside its `model` and its code.

        Give names and JSON values. A run stores them, and resumes only if they are the same.
        """
        return {}

    def room(self, length: int) -> int | None:
        """How many tokens fit after a prompt of this length, if that is known. No request asks for more."""
        return None

    async def cache_sizes(self) -> Sequence[int | None]:
        """How many tokens the KV cache of each of the started policy's servers holds, or None if unknown.

        The engine makes its episodes fit. Give no sizes at all if contexts are not kept between turns.
        """
        return ()

    def place(self, key: str, server: int) -> None:  # noqa: B027
        """Send the episode's requests to the server that has this place in `cache_sizes`."""

    def reroute(self, key: str) -> bool:
        """Have a router choose a worker for the episode again. False if there is none to ask."""
        return False

    def abort(self, key: str) -> None:  # noqa: B027
        """Ask the running `generate` with this `key` to return what it has, with the finish "abort".

        There may be none running. By default, a generation runs to its end.
        """

    def release(self, key: str) -> None:  # noqa: B027
        """Drop what was kept for an episode that is over."""

    async def aclose(self) -> None:  # noqa: B027
        """Free what `start` took."""


_ONE_RAW_TOKEN: dict[str, Any] = {"max_tokens": 1, "stop": (), "sampling": Sampling(temperature=1.0)}


def _lookahead(generation: Generation) -> Lookahead:
    if "candidates" not in generation.per_token:
        raise ServerError("the reply lacks the log-probs of the tokens that were asked about")
    version = next((span.version for span in generation.weight_versions), None)
    return Lookahead(generation.per_token["candidates"][0], version)
