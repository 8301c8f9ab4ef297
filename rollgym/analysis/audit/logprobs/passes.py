"""Runs a transformers model over a long sequence in bounded memory, with no code of any policy."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rollgym.analysis.audit.logprobs.reference import Span


def logits_by_span(
    model: Any, ids: list[int], offset: int, spans: Iterable[Span]
) -> Iterator[torch.Tensor | None]:
    """For each span, the float32 logits that predict its tokens, or None if it has none.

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
