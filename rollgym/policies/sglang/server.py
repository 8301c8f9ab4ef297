"""Finds out at start-up what is behind an address."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yarl import URL

from rollgym.errors import InputError
from rollgym.net import HttpClient, is_loopback, parse_url, shown
from rollgym.policies.precision import is_quantised_cache, precision_named
from rollgym.policies.served.asking import ask, first_answer, route

log = logging.getLogger(__name__)
# New servers log a warning for the get_ names, which are the only ones that routers and old servers have.
MODEL_INFO = "model_info", "get_model_info"
SERVER_INFO = "server_info", "get_server_info"
#: Fields that smg silently leaves out when it rebuilds a request, and those that sglang-router does.
_SMG_DROPS = frozenset({"stop_regex", "logit_bias", "spaces_between_special_tokens"})
_ROUTER_DROPS = _SMG_DROPS | {
    *("custom_params", "cache_salt", "session_id", "routing_key"),
    *("return_routed_experts", "routed_experts_start_len", "return_sampling_mask"),
}
NO_TOKENIZER = (
    "the server runs with skip_tokenizer_init, so it cannot stop at a tag; "
    "start it without --skip-tokenizer-init"
)
# The scheduler takes prompts below the context length less 6, and stops a reply 2 short of it.
PROMPT_MARGIN, _TOTAL_MARGIN = 6, 2
#: If the server counts more than this beyond the ids that were sent, draft tokens do not explain it.
_MOST_DRAFT_TOKENS = 1024

_INPUT_LIMIT = re.compile(r"maximum allowed length \((\d+) tokens")
_CONTEXT = re.compile(r"context length (?:of |is |\()(\d+) tokens")
_COUNTED_INPUT = re.compile(r"The input \((\d+) tokens\)|(\d+) tokens from the input")
_PROMPT_TOO_LONG = re.compile(r"longer than the model's context length|exceeds the maximum allowed length")


class Window(NamedTuple):
    """How many tokens a server takes."""

    #: The most tokens that a prompt and its reply may hold together.
    total: int
    #: The most that a prompt may hold.
    prompt: int

    @classmethod
    def of_context(cls, context: int, draft_tokens: int = 0) -> "Window":
        return cls(context - max(_TOTAL_MARGIN, draft_tokens), context - PROMPT_MARGIN - 1)

    @classmethod
    def of_input_limit(cls, limit: int, draft_tokens: int = 0) -> "Window":
        return cls.of_context(limit + PROMPT_MARGIN, draft_tokens)

    def room(self, length: int) -> int:
        """How many tokens fit after a prompt of this length."""
        return max(0, self.total - length) if length <= self.prompt else 0

    def within(self, other: "Window | None") -> "Window":
        return self if other is None else Window(min(self.total, other.total), min(self.prompt, other.prompt))


def draft_tokens(info: Mapping[str, Any]) -> int:
    """The tokens that speculative decoding adds to each request's length, by the server's settings."""
    if not info.get("speculative_algorithm"):
        return 0
    tree = (info.get("speculative_eagle_topk") or 0) * (info.get("speculative_num_steps") or 0)
    return int(max(tree, info.get("speculative_num_draft_tokens") or 0))


def stated_window(refusal: str, sent: int) -> Window | None:
    """The window that the refusal of a prompt of `sent` ids states, if it states one that adds up."""
    counted = _COUNTED_INPUT.search(refusal)
    drafts = int(counted[1] or counted[2]) - sent if counted else 0
    if not 0 <= drafts <= _MOST_DRAFT_TOKENS:
        return None
    if limit := _INPUT_LIMIT.search(refusal):
        return Window.of_input_limit(int(limit[1]))
    if context := _CONTEXT.search(refusal):
        return Window.of_context(int(context[1]), drafts)
    return None


def blames_prompt(refusal: str) -> bool:
    """Whether a refusal says that the prompt alone is too long, and gives no figure to check that by."""
    return bool(_PROMPT_TOO_LONG.search(refusal)) and not re.search(r"\d tokens", refusal)


@dataclass(eq=False)
class SGLangServer:
    """A worker or a router. What it would not tell stays None."""

    url: URL
    #: Where it names its model.
    model_url: URL
    #: Whose settings these are: its own, or those of a worker behind it.
    described_by: URL
    model: str | None = None
    tokenizer: str | None = None
    window: Window | None = None
    deterministic: bool | None = None
    has_grammar: bool = True
    #: Its --dtype, which may be "auto".
    dtype: str | None = None
    #: Whether it was told to quantise its weights or its cache.
    quantises: bool = False
    #: Differs from one start of the server to the next.
    launch: object = None
    is_router: bool = False
    #: The fields of a request that do not reach the model.
    drops: frozenset[str] = frozenset()
    generate_url: URL = field(init=False)

    def __post_init__(self) -> None:
        self.generate_url = route(self.url, "generate")

    def precision(self, config: dict[str, Any]) -> str | None:
        """What it runs in. It does not say what "auto" became, so that takes the model's `config`."""
        if self.quantises or config.get("quantization_config"):
            return None
        if self.dtype != "auto":
            return precision_named(self.dtype)
        if not config:
            return None
        saved = precision_named(config.get("dtype") or config.get("torch_dtype") or "float32")
        if saved != "float32":
            return saved
        return "bfloat16" if config.get("model_type", "").startswith("gemma") else "float16"


async def workers(http: HttpClient, router: URL) -> list[URL] | None:
    """None if this is no router."""
    listed = (await ask(http, router, "workers")).get("workers")
    if listed is None:
        return None
    # A data-parallel worker is listed once for each rank, as url@rank.
    addresses = dict.fromkeys(re.sub(r"@\d+$", "", worker["url"]) for worker in listed)
    found = [parse_url(address) for address in addresses if address.startswith("http")]
    http.strangers |= {worker.origin() for worker in found if not shares_key(router, worker)}
    return found


def shares_key(router: URL, worker: URL) -> bool:
    """Whether the router's key may go to a worker that it lists.

    A router passes the key to its workers anyway. But from here, a distant router's `localhost` is another
    machine, and a plain address behind its TLS is on another network.
    """
    if router.scheme == "https" and worker.scheme != "https":
        return False
    return is_loopback(router) or not is_loopback(worker)


def launch_of(info: dict[str, Any]) -> object:
    """Unless its random seed was given, a server draws one at each start. New ones also time their start."""
    return (info["random_seed"], info.get("startup_time")) if "random_seed" in info else None


async def discover(http: HttpClient, url: URL) -> SGLangServer:
    model_url, model = await first_answer(http, [route(url, path) for path in MODEL_INFO], kind="SGLang")
    described_by, info = url, await ask(http, url, *SERVER_INFO)
    try:
        listed = await workers(http, url)
    except InputError:  # a gateway may refuse the routes that it does not know
        listed = None
    # sglang-router describes itself. smg passes on a worker's description, and only its list gives it away.
    drops: frozenset[str] = frozenset()
    if "router_manager" in info:
        drops, info = _ROUTER_DROPS, {}
    elif listed is not None:
        drops = _SMG_DROPS
    if drops:
        described_by, info = await _first_worker_info(http, listed or []) or (url, info)
    if info.get("skip_tokenizer_init"):
        raise InputError(f"{shown(url)}: {NO_TOKENIZER}")
    if model.get("is_generation") is False:
        raise InputError(f"{shown(url)} serves an embedding or reward model, which cannot generate")
    version = tuple(map(int, re.findall(r"\d+", str(info.get("version")))[:3]))
    if (0, 1) < version < (0, 5, 5):  # a build from source calls itself 0.0.0
        raise InputError(f"{shown(url)} runs SGLang {info['version']}, and rollgym needs 0.5.5 or later")
    # From version 1 on, the limit that a server announces leaves room for its draft tokens.
    drafts = draft_tokens(info) if version < (1,) else 0
    return SGLangServer(
        url,
        model_url,
        described_by,
        model=model.get("model_path"),
        tokenizer=model.get("tokenizer_path") or model.get("model_path"),
        window=await _window(http, url, info, drafts),
        deterministic=info.get("enable_deterministic_inference"),
        has_grammar=info.get("grammar_backend") != "none",
        dtype=info.get("dtype"),
        quantises=bool(info.get("quantization")) or is_quantised_cache(info.get("kv_cache_dtype")),
        launch=launch_of(info),
        is_router=bool(drops),
        drops=drops,
    )


async def _first_worker_info(http: HttpClient, listed: list[URL]) -> tuple[URL, dict[str, Any]] | None:
    for worker in listed[:3]:
        try:
            return worker, await ask(http, worker, *SERVER_INFO)
        except InputError as error:
            log.warning("a worker behind the router would not describe itself: %s", error)
    return None


async def _window(http: HttpClient, url: URL, info: dict[str, Any], drafts: int) -> Window | None:
    # The scheduler's own figure is best: it also accounts for a KV pool smaller than the context.
    if limit := info.get("max_req_input_len"):
        return Window.of_input_limit(limit, drafts)
    listed = (await ask(http, url, "v1/models")).get("data") or [{}]
    context = info.get("context_length") or listed[0].get("max_model_len")
    return Window.of_context(context, drafts) if context else None
