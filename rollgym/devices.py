"""Chooses where, and at what precision, a torch model runs. torch is imported only when asked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from rollgym.errors import InputError, first_line

DTYPES = ("float32", "bfloat16", "float16")
_MUST_BE_EXPLICIT = ContextVar("devices must be explicit", default=False)


@contextmanager
def explicit_devices() -> Iterator[None]:
    """For a trainer's worker: what is opened in this block may not pick a device for itself."""
    token = _MUST_BE_EXPLICIT.set(True)
    try:
        yield
    finally:
        _MUST_BE_EXPLICIT.reset(token)


def require_device(device: str | None, model: str, setting: str) -> None:
    """Call it before loading `model`, whose device is given by `setting`."""
    if not device and _MUST_BE_EXPLICIT.get():
        raise InputError(
            f"each of the trainer's workers would load {model} onto a training GPU. Serve it once and "
            f"give its URL, or set {setting} to cpu or to a spare GPU"
        )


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


def on_device(device: Any) -> AbstractContextManager[Any]:
    """Make a model's GPU the current one. That belongs to a thread, and Triton's kernels launch on it."""
    import torch

    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
