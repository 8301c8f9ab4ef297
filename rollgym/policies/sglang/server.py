"""Finds out at start-up what is behind an address."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from yarl import URL

from rollgym.errors import InputError, Unavailable
from rollgym.net import HttpClient, Retrier, parse_url, shown

log = logging.getLogger(__name__)
_TIMEOUT = 20.0
#: How far below the context length the scheduler sets its limit on prompts.
MARGIN = 6
NO_TOKENIZER = (
    "the server runs with skip_tokenizer_init, so it cannot stop at a tag; "
    "start it without --skip-tokenizer-init"
)


@dataclass
class Server:
    """A worker or a router. What it would not tell stays None."""

    url: URL
    model: str | None = None
    tokenizer: str | None = None
    version: tuple[int, ...] | None = None
    #: The most tokens that a prompt and its reply may hold together, and that a prompt may.
    window: tuple[int, int] | None = None
    deterministic: bool | None = None
    is_router: bool = False
    #: A router's workers, and when they were listed.
    workers: tuple[list[URL], float] = ([], float("-inf"))
    episodes: int = 0
    avoid_until: float = 0.0
    generate_url: URL = field(init=False)

    def __post_init__(self) -> None:
        self.generate_url = route(self.url, "generate")

    def older_than(self, *version: int) -> bool:
        return self.version is not None and self.version < version


def route(base: URL, path: str) -> URL:
    return base.with_path(f"{base.path.rstrip('/').removesuffix('/generate')}/{path}", keep_query=True)


async def ask(http: HttpClient, base: URL, *paths: str, body: object = None) -> dict[str, Any]:
    """The JSON object at the first of `paths` that this server has, else an empty one."""
    for url in (route(base, path) for path in paths):
        try:
            reply = await Retrier(0, quiet=True).run(lambda: http.send(url, body, timeout=_TIMEOUT))  # noqa: B023
        except Unavailable as error:
            raise InputError(f"cannot reach the SGLang server: {error}") from None
        if reply.status in (401, 403):
            raise InputError(f"{http.explain(url, reply)}. Put the server's API key in ROLLGYM_API_KEY.")
        if reply.status == 200:
            try:
                return msgspec.json.decode(reply.body, type=dict)
            except (msgspec.DecodeError, UnicodeError):
                continue
    return {}


async def workers(http: HttpClient, router: URL) -> list[URL]:
    listed = (await ask(http, router, "workers")).get("workers", [])
    # A data-parallel worker is listed once for each rank, as url@rank.
    return [parse_url(url) for url in dict.fromkeys(re.sub(r"@\d+$", "", w["url"]) for w in listed)]


async def discover(http: HttpClient, url: URL) -> Server:
    # The get_ names come first because old servers and the router have no others.
    model = await ask(http, url, "get_model_info", "model_info")
    info = await ask(http, url, "get_server_info", "server_info")
    is_router = "router_manager" in info
    if is_router:
        info = await _first_worker_info(http, url)
    if info.get("skip_tokenizer_init"):
        raise InputError(f"{shown(url)}: {NO_TOKENIZER}")
    if model.get("is_generation") is False:
        raise InputError(f"{shown(url)} serves an embedding or reward model, which cannot generate")
    version = tuple(map(int, re.findall(r"\d+", str(info.get("version")))[:3]))
    return Server(
        url,
        model=model.get("model_path"),
        tokenizer=model.get("tokenizer_path") or model.get("model_path"),
        version=version if version > (0, 1) else None,  # a build from source calls itself 0.0.0
        window=await _window(http, url, info),
        deterministic=info.get("enable_deterministic_inference"),
        is_router=is_router,
    )


async def _first_worker_info(http: HttpClient, router: URL) -> dict[str, Any]:
    for worker in (await workers(http, router))[:3]:
        try:
            return await ask(http, worker, "get_server_info", "server_info")
        except InputError as error:
            log.warning("a worker behind the router would not describe itself: %s", error)
    return {}


async def _window(http: HttpClient, url: URL, info: dict[str, Any]) -> tuple[int, int] | None:
    # The scheduler's own figure is best: it also accounts for a KV pool smaller than the context.
    limit = info.get("max_req_input_len")
    if limit is None:
        listed = (await ask(http, url, "v1/models")).get("data") or [{}]
        context = info.get("context_length") or listed[0].get("max_model_len")
        limit = context and context - MARGIN
    return window_for(limit) if limit else None


def window_for(input_limit: int) -> tuple[int, int]:
    return input_limit + 4, input_limit - 1
