"""Loads a causal language model onto the best device."""

from typing import Any

from rollgym.devices import choose_device, torch_dtype
from rollgym.errors import InputError, first_line, require_extra


def load_model(name: str, device: str | None = None, dtype: str = "float32") -> Any:
    require_extra("local", "torch", f"Running {name} in this process")
    precision = torch_dtype(dtype)
    device = choose_device(device)
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=precision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name!r}: {first_line(error)}") from None
    return model.to(device).eval()
