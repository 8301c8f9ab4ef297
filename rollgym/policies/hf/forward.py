"""Advances many sequences by one forward pass, each over a KV cache of its own.

transformers' continuous batching has one seed for all requests and no stop strings, and `generate`
can neither admit a request in mid-flight nor keep a cache for each. So the new tokens of all
sequences are packed into one row, and an attention function takes them apart again. The model's
weights are read once a step, and nothing is padded or copied when the batch changes.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import signature
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollgym.core.text import shared_start

log = logging.getLogger(__name__)
_ATTENTION = "rollgym_packed"
_GROWTH = 256


@dataclass
class Cache:
    """What the model has computed for `ids`."""

    ids: list[int] = field(default_factory=list)
    layers: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    native: Any = None


class Feed(NamedTuple):
    """New ids for a cache. With `branches`, they are that many equally long alternatives, laid end to end.

    Each alternative sees the cache and itself, and none is kept.
    """

    cache: Cache
    ids: list[int]
    branches: int = 0

    @property
    def stride(self) -> int:
        return len(self.ids) // (self.branches or 1)


Work = Sequence[Feed]


class Separate:
    """One pass for each sequence, through the model's own cache. Right for every architecture."""

    #: Whether a prompt may be fed in parts, and a cache be branched from.
    chunks = False

    def __init__(self, model: Any) -> None:
        self._model = model
        # The name changed within transformers 5.
        self._cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def reuse(self, ids: list[int], own: Cache | None, others: Sequence[Cache]) -> Cache:
        """A cache that holds as much of `ids` as can be had, short of the last one."""
        # A recurrent state cannot be rewound, so only an exact prefix will do.
        return own if own and len(own.ids) < len(ids) and own.ids == ids[: len(own.ids)] else Cache()

    def step(self, work: Work) -> torch.Tensor:
        """Feed each cache its new ids, and return next-token logits for each cache or branch."""
        rows = []
        for cache, ids, _ in work:
            fed = torch.tensor([ids], device=self._model.device)
            output = self._model(fed, use_cache=True, logits_to_keep=1, **{self._cache_name: cache.native})
            cache.native = getattr(output, self._cache_name, None)
            cache.ids = cache.ids + ids if cache.native is not None else []
            rows.append(output.logits[0, -1])
        return torch.stack(rows)


class Packed(Separate):
    """One pass for all sequences. Needs a model whose only mixing of positions is plain attention."""

    chunks = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        AttentionInterface.register(_ATTENTION, _attend)
        config = model.config
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        self._windows = [window if kind == "sliding_attention" else None for kind in kinds]

    def reuse(self, ids: list[int], own: Cache | None, others: Sequence[Cache]) -> Cache:
        # The samples of a group, and prompts with the same examples, share a long start.
        donor = own or max(others, key=lambda cache: shared_start(cache.ids, ids), default=Cache())
        length = min(shared_start(donor.ids, ids), len(ids) - 1)
        if donor is own:
            return Cache(ids[:length], donor.layers)
        layers = {n: [part[:, :, :length].clone() for part in pair] for n, pair in donor.layers.items()}
        return Cache(ids[:length], layers)

    def step(self, work: Work) -> torch.Tensor:
        device = self._model.device
        positions = [len(feed.cache.ids) + n % feed.stride for feed in work for n in range(len(feed.ids))]
        ends = accumulate(feed.stride for feed in work for _ in range(feed.branches or 1))
        with self._our_attention():
            logits: torch.Tensor = self._model(
                torch.tensor([[token for feed in work for token in feed.ids]], device=device),
                position_ids=torch.tensor([positions], device=device),
                use_cache=False,
                logits_to_keep=torch.tensor(list(ends), device=device) - 1,
                packed=(work, self._windows),
            ).logits[0]
        for cache, ids, branches in work:
            cache.ids += [] if branches else ids
        return logits

    @contextmanager
    def _our_attention(self) -> Iterator[None]:
        # Only for the pass, so that the model stays an ordinary one for whoever else holds it.
        config = self._model.config
        before, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            yield
        finally:
            config._attn_implementation = before


def choose_forward(model: Any) -> Separate:
    """`Packed`, if it gives this model's own logits."""
    config = model.config
    plain_layers = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    # These rescale with the longest sequence in the pass, which a short trial would not show.
    moving_rope = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    if plain_layers and not moving_rope and _packing_agrees(model):
        return Packed(model)
    log.warning("%s cannot be batched here, so its episodes take turns; SGLang is faster", config.model_type)
    return Separate(model)


def _packing_agrees(model: Any) -> bool:
    def trial(forward: Separate) -> torch.Tensor:
        first, second = Cache(), Cache()
        forward.step([Feed(first, [11, 12, 13]), Feed(second, [14, 15])])
        return forward.step([Feed(first, [16]), Feed(second, [17, 18])]).float().log_softmax(-1)

    expected = trial(Separate(model))
    try:
        found = trial(Packed(model))
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError, KeyError):
        return False
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.5
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=tolerance)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    packed: tuple[Work, list[int | None]],
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if options.get("s_aux") is not None:
        raise ValueError("attention sinks are not supported")
    work, windows = packed
    layer, window = module.layer_idx, windows[module.layer_idx]
    sizes = [len(feed.ids) for feed in work]
    outputs = []
    for feed, q, *new in zip(work, *(torch.split(x, sizes, 2) for x in (query, key, value)), strict=True):
        start, count = len(feed.cache.ids), q.shape[2]
        first = max(0, start - window + 1) if window else 0
        k, v = (part[:, :, first : start + count] for part in _store(feed.cache, layer, new))
        if count == 1:
            # The query heads that share a KV head pose as its queries, so the cache is read once.
            grouped = q.reshape(1, k.shape[1], -1, q.shape[3])
            outputs.append(
                scaled_dot_product_attention(grouped, k, v, scale=scaling).reshape(*q.shape[:3], -1)
            )
            continue
        seen = torch.arange(first, start + count, device=q.device)
        distance = seen[-count:, None] - seen
        mask = distance >= 0
        if feed.branches:
            branch = (seen - start).div(feed.stride, rounding_mode="floor")
            mask &= (branch < 0) | (branch == branch[-count:, None])
            position = seen - branch.clamp(min=0) * feed.stride
            distance = position[-count:, None] - position
        if window:
            mask &= distance < window
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def _store(cache: Cache, layer: int, new: list[torch.Tensor]) -> list[torch.Tensor]:
    start = len(cache.ids)
    end = start + new[0].shape[2]
    pair = cache.layers.setdefault(layer, [part[:, :, :0] for part in new])
    for n, part in enumerate(new):
        if pair[n].shape[2] < end:
            grown = part.new_empty(1, part.shape[1], end + _GROWTH, part.shape[3])
            grown[:, :, :start] = pair[n][:, :, :start]
            pair[n] = grown
        pair[n][:, :, start:end] = part
    return pair
