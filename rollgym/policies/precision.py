"""The number format that a sampler runs in. It decides how exactly its log-probs can be reproduced."""

from collections.abc import Iterable

#: The gap between 1 and the next number in each format.
EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_ALIASES = {"float": "float32", "half": "float16", "bf16": "bfloat16", "fp16": "float16"}


def precision_named(dtype: object) -> str | None:
    """The precision that a torch dtype or a server's setting stands for. None if it is none of ours."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    return name if name in EPSILON else None


def coarsest(precisions: Iterable[str | None]) -> str | None:
    """The least exact of those that are known."""
    known = [precision for precision in precisions if precision is not None and precision in EPSILON]
    return max(known, key=EPSILON.__getitem__, default=None)


def is_quantised_cache(dtype: object) -> bool:
    """Whether a server's --kv-cache-dtype is a format such as fp8."""
    return dtype not in (None, "auto") and precision_named(dtype) is None
