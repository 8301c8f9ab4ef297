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
    """A request to a policy to continue `ids`.

    `key` is the same for all of an episode's requests, and differs from every other episode's.

    With `candidates`, the generation's `per_token["candidates"]` holds their log-probs at each position.
    `seed_required` says that the user gave the seed. Otherwise a policy may leave it out.
    `end_ids` end the turn as the model's EOS does. They are its template's, which its config may not list.
    `json_schema` is what the reply must fit. Only a policy that `has_grammar` is given one.
    """

    ids: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    key: str = ""
    seed: int = 0
    task: tuple[str, str] = ("", "")
    turn: int = 0
    candidates: tuple[int, ...] = ()
    seed_required: bool = False
    end_ids: tuple[int, ...] = ()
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
    """A policy's reply: the sampled ids and their log-probs, with the stop tag or end-of-turn token kept.

    `finish` is "length" with fewer ids than were asked for when the context is full, or, if it is
    `capped`, when the server has a lower limit on new tokens. `per_token` holds server data with an entry
    for each id, which is cut with them; `meta` holds the rest. `cached_tokens` is how many of the
    request's ids the server found in its cache, if it says.
    """

    ids: list[int]
    logprobs: list[float]
    finish: Literal["stop", "eos", "length", "abort"]
    logprob_kind: LogprobKind = "tempered"
    weight_versions: tuple[WeightSpan, ...] = ()
    meta: dict[str, Any] = {}
    per_token: dict[str, list[Any]] = {}
    capped: bool = False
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
    """The base class for a model that plays. Write `generate`; the engine starts and closes the policy."""

    #: Names the model in a run's settings. Set by `start` at the latest.
    model: str = ""
    #: What the model runs in: "float32", "bfloat16" or "float16". A run records it for the audit.
    #: None if that is unknown, or if the model is quantised.
    precision: str | None = None
    #: How many episodes at once keep this policy busy.
    concurrency: int = 64
    #: Whether a request's seed decides what is sampled.
    seeded: bool = True
    #: Whether `generate` heeds `Request.candidates`, which constrained turns and beams need.
    scores_candidates: bool = False
    #: Whether `generate` heeds `Request.json_schema`, and then marks its log-probs as constrained.
    has_grammar: bool = False
    #: Whether it never changes `Request.ids`, and never reads it once it has answered. The engine then
    #: lends it the episode's own list, which saves copying a long context on each turn.
    borrows_ids: bool = False

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        """Get ready, and return the model's tokenizer. One that is given must be checked against it."""
        if tokenizer is None:
            raise InputError(f"{type(self).__name__} has no tokenizer of its own; name one")
        return tokenizer

    @abstractmethod
    async def generate(self, request: Request) -> Generation:
        """Sample a continuation of `request.ids`. Raise `Unavailable` in an outage.

        The request's stops are only a hint, since the engine cuts at them itself.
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
        """How many tokens fit after a prompt of this length, if that is known."""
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
        """Ask the episode's running generation to return early with what it has."""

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
