"""Asks vLLM how large its KV cache is, which it tells in the labels of one of its metrics."""

import re

from yarl import URL

from rollgym.errors import RollgymError
from rollgym.net import HttpClient, Transient
from rollgym.policies.served.asking import route
from rollgym.policies.served.caches import pooled

_CONFIG = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_TIMEOUT = 20.0


async def cache_size(http: HttpClient, url: URL) -> int | None:
    """That of all its data-parallel engines together."""
    try:
        reply = await http.send(route(url, "metrics"), timeout=_TIMEOUT)
    except (Transient, RollgymError):
        return None
    engines = _CONFIG.findall(reply.body.decode(errors="replace"))
    return pooled([_size_in(dict(_LABEL.findall(labels))) for labels in engines])


def _size_in(labels: dict[str, str]) -> int | None:
    if labels.get("enable_prefix_caching") == "False":
        return 0
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    # Where a model's layers are of several kinds, a token takes several blocks. The first label knows that.
    in_blocks = numbers.get("block_size", 0) * numbers.get("num_gpu_blocks", 0)
    return numbers.get("kv_cache_size_tokens") or in_blocks or None
