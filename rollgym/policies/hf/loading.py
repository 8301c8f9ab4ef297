"""Loads a causal language model onto the best device."""

from typing import Any

from rollgym.errors import InputError, first_line, require_extra

DTYPES = ("float32", "bfloat16", "float16")


def load_model(name: str, device: str | None = None, dtype: str = "float32") -> Any:
    require_extra("local", "torch", f"Running {name} in this process")
    device = choose_device(device, dtype)
    import torch
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name!r}: {first_line(error)}") from None
    return model.to(device).eval()


def choose_device(device: str | None, dtype: str) -> str:
    if dtype not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    import torch

    device = device or ("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"cannot use the device {device!r}: {first_line(error)}") from None
    return device
