"""Figures as `--json` prints them."""

from typing import Any


def json_form(value: Any) -> Any:
    """Turn named tuples into dicts, at any depth, so that JSON keeps their fields' names."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: json_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_form(item) for item in value]
    return value
