"""Chooses where, and at what precision, a torch model runs. torch is imported only when asked."""

from typing import Any

from rollgym.errors import InputError, first_line

DTYPES = ("float32", "bfloat16", "float16")


def choose_device(device: str | None = None) -> str:
    """The given device, once it has been tried; or else CUDA, then MPS, then the CPU."""
    import torch

    if not device:
        if torch.cuda.is_available():
            device = "cuda"
        elif torch.mps.is_available():
            device = "mps"
        else:
            device = "cpu"
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"cannot use the device {device!r}: {first_line(error)}") from None
    return device


def torch_dtype(name: str) -> Any:
    if name not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    import torch

    return getattr(torch, name)
