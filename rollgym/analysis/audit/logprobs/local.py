"""The reference in this process: a model in float32, and a copy in half precision to measure noise with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from itertools import repeat
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rollgym.analysis.audit.logprobs.comparison import (
    GROUPS,
    IMPOSSIBLE,
    TOP,
    Chunk,
    Comparison,
    Reference,
    SampledToken,
    spans,
)
from rollgym.errors import InputError, first_line
from rollgym.policies.precision import precision_named

# A pass holds a row of logits for each sampled token, and attention may hold a score for each pair of ids.
_SPAN = 512
# Reading a row takes several temporary copies of it.
_ROWS = 64
# The logits of a group of unlikely tokens lie within this of each other.
_GROUP_WIDTH = 1.5


def logits_by_span(
    model: Any, ids: list[int], offset: int, spans: Iterable[Chunk]
) -> Iterator[torch.Tensor | None]:
    """Run a model over a long sequence in bounded memory, with no code of any policy.

    For each span, the float32 logits that predict its tokens, or None if it has none.

    `offset` is the index in `ids` of the response's first token.
    """
    cached = _continues_from_cache(model)
    # The name changed within transformers 5.
    cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    cache = None
    for span in spans:
        if not (cached or span.tokens):
            yield None
            continue
        start = span.start if cached else 0
        # A pass must give some logits, though only its cache may be wanted.
        rows = [offset + token.position - 1 - start for token in span.tokens] or [0]
        keep = torch.tensor(rows, device=model.device)
        fed = torch.tensor([ids[start : span.end]], device=model.device)
        caching: dict[str, Any] = {"use_cache": cached and (cache is not None or span.end < len(ids))}
        if cache is not None:
            caching[cache_name] = cache
        with _arithmetic(model):
            output = model(fed, logits_to_keep=keep, **caching)
        if caching["use_cache"]:
            cache = getattr(output, cache_name)
        logits = output.logits[0]
        if len(logits) != len(rows):  # the model ignored `logits_to_keep`
            logits = logits[keep]
        yield logits.float() if span.tokens else None


def _continues_from_cache(model: Any) -> bool:
    """Whether a pass over a span and its cache equals one over the whole sequence.

    It does for plain attention. A recurrent layer may take only one token at a time after its cache, and
    some position encodings change with the length. Such a model is run from the start for each span.
    """
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    moving_rope = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    recurrent = getattr(model, "_is_stateful", False)
    return layers <= {"full_attention", "sliding_attention"} and not (moving_rope or recurrent)


def _arithmetic(model: Any) -> AbstractContextManager[Any]:
    on_cpu_in_half = model.device.type == "cpu" and model.dtype != torch.float32
    return _ProductsInFloat32() if on_cpu_in_half else nullcontext()


class _ProductsInFloat32(TorchFunctionMode):
    """Multiplies half-precision matrices in float32 and rounds the result, which is what a GPU does.

    Most CPUs are several times faster at this than at half precision itself.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.linear or kwargs:
            return function(*args, **kwargs or {})
        widened = (None if tensor is None else tensor.float() for tensor in args)
        return function(*widened).to(args[0].dtype)


class LocalReference(Reference):
    def __init__(self, model: Any, half_precision_copy: Any = None) -> None:
        self._model, self._copy = model, half_precision_copy
        self.id_limit = model.get_input_embeddings().num_embeddings
        if half_precision_copy is not None:
            self.precision = precision_named(half_precision_copy.dtype)

    def compare(self, prompt: list[int], response: list[int], tokens: Sequence[SampledToken]) -> Comparison:
        try:
            with torch.inference_mode():
                return self._compare(prompt + response[: tokens[-1].position], len(prompt), tokens)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"the device is out of memory; try --device cpu, or give --model an SGLang server's address "
                f"({first_line(error)})"
            ) from None

    def _compare(self, ids: list[int], offset: int, tokens: Sequence[SampledToken]) -> Comparison:
        pieces = list(spans(offset, tokens, _SPAN))
        exact = logits_by_span(self._model, ids, offset, pieces)
        rounded = repeat(None) if self._copy is None else logits_by_span(self._copy, ids, offset, pieces)
        parts = []
        for span, logits, noisy in zip(pieces, exact, rounded, strict=False):
            if logits is None:
                continue
            for start in range(0, len(span.tokens), _ROWS):
                rows = slice(start, start + _ROWS)
                parts.append(_read(span.tokens[rows], logits[rows], None if noisy is None else noisy[rows]))
        comparison = Comparison.joined(parts)
        if not torch.from_numpy(comparison.logit_noise + comparison.raw).isfinite().all():
            precision = self.precision or "float32"
            raise InputError(f"the model overflows in {precision}, so its log-probs cannot be recomputed")
        return comparison


def _read(tokens: Sequence[SampledToken], logits: torch.Tensor, noisy: torch.Tensor | None) -> Comparison:
    """Reduce each token's row of logits to the few numbers that the tests need."""
    device = logits.device
    ids = torch.tensor([[token.id] for token in tokens], device=device)
    temperatures = torch.tensor([token.temperature for token in tokens], device=device)
    tempered = logits / temperatures[:, None]
    for row, token in zip(tempered, tokens, strict=True):
        if token.allowed:
            forbidden = torch.ones_like(row, dtype=torch.bool)
            forbidden[list(token.allowed)] = False
            row.masked_fill_(forbidden, -torch.inf)
    logprobs = tempered.log_softmax(-1).clamp_(min=IMPOSSIBLE)
    top = logprobs.topk(min(TOP, logprobs.shape[1]))
    group_total, group_mean = _group_tail(logprobs, top.indices, temperatures)
    measured = {
        "expected": logprobs.gather(1, ids)[:, 0],
        "raw": logits.gather(1, ids)[:, 0] - logits.logsumexp(-1),
        "top": top.values,
        "group_total": group_total,
        "group_mean": group_mean,
        "logit_noise": torch.zeros_like(temperatures),
    }
    if noisy is not None:
        # What all logits gain together cancels in the softmax, and `std` leaves it out too.
        likeliest = logits.topk(top.values.shape[1]).indices
        errors = noisy.gather(1, likeliest) - logits.gather(1, likeliest)
        measured["logit_noise"] = errors.std(-1) / temperatures
    return Comparison.of(tokens, **{name: values.cpu().numpy() for name, values in measured.items()})


def _group_tail(
    logprobs: torch.Tensor, top: torch.Tensor, temperatures: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Group the tokens outside `top` by how far below it they are. Returns log totals and mean log-probs."""
    below = (logprobs.gather(1, top[:, -1:]) - logprobs).mul_(temperatures[:, None] / _GROUP_WIDTH)
    groups = below.nan_to_num_().clamp_(0, GROUPS - 1).long()
    weights = logprobs.exp().scatter_(1, top, 0.0)
    empty = logprobs.new_zeros(len(logprobs), GROUPS)
    totals = empty.scatter_add(1, groups, weights)
    means = empty.scatter_add(1, groups, weights.mul_(logprobs)) / totals.clamp(min=1e-37)
    return totals.log().clamp(min=IMPOSSIBLE), means
