"""Figures as `--json` prints them."""

from typing import Any


def json_form(value: Any) -> Any:
    """Named tuples as JSON objects."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: json_form(item) for key, item in value.items()}
    return list(map(json_form, value)) if isinstance(value, list) else value
