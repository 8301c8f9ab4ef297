"""Makes sure that our ids mean what the server's do. An id that it lacks would kill SGLang."""

import asyncio
import json
import logging
from typing import Any, Protocol

from yarl import URL

from rollgym.errors import InputError
from rollgym.net import HttpClient, shown
from rollgym.policies.saved import model_folder
from rollgym.policies.served.asking import ask
from rollgym.policies.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_PROBE = "Röntgen's 1901 prize: <search> 北京, naïve?</search>\n\n\tdef f(x):  return x_1 + 23456"


class ServedModel(Protocol):
    """An address, with the names of the weights and the tokenizer that it serves, where it tells them."""

    @property
    def url(self) -> URL: ...
    @property
    def model(self) -> str | None: ...
    @property
    def tokenizer(self) -> str | None: ...


async def served_tokenizer(server: ServedModel) -> Tokenizer:
    if server.tokenizer is None:
        raise InputError(
            f"{shown(server.url)} does not say which model it serves. Is it an SGLang server, "
            "and is the address free of a path such as /v1? If so, name the tokenizer with --tokenizer."
        )
    try:
        return await asyncio.to_thread(Tokenizer.load, server.tokenizer)
    except InputError as error:
        raise InputError(f"{error} That is the server's; name a copy of it with --tokenizer.") from None


async def check_tokenizer(http: HttpClient, server: ServedModel, tokenizer: Tokenizer) -> None:
    # The last entries are where two variants of a vocabulary differ.
    text = _PROBE + " ".join(tokenizer.decode([n]) for n in range(tokenizer.size - 8, tokenizer.size))
    reply = await ask(http, server.url, "tokenize", body={"prompt": text, "add_special_tokens": False})
    if "tokens" in reply:
        same = reply["tokens"] == tokenizer.encode_prompt(text)
    elif server.tokenizer == tokenizer.name:
        return
    else:
        try:
            same = (await served_tokenizer(server)).fingerprint == tokenizer.fingerprint
        except InputError:
            log.warning("cannot check that %r is the tokenizer of %s", tokenizer.name, shown(server.url))
            return
    if not same:
        raise InputError(
            f"the tokenizer {tokenizer.name!r} is not the server's: "
            f"{shown(server.url)} uses {server.tokenizer!r}, which gives other ids"
        )


def model_config(server: ServedModel) -> dict[str, Any]:
    """The served model's config.json, with its text part on top. Empty if that cannot be had here."""
    if server.model is None:
        return {}
    try:
        path = model_folder(server.model, ["config.json"]) / "config.json"
        config: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return config | (config.get("text_config") or {})


def embedding_rows(config: dict[str, Any]) -> int | None:
    """The model's own vocabulary size. The server does not report it."""
    size = config.get("vocab_size")
    return size if isinstance(size, int) else None
