"""The policy's API key. No other service may be sent it."""

import os
from typing import TypedDict

_VARIABLE = "ROLLGYM_API_KEY"


class Key(TypedDict, total=False):
    """Arguments for an `HttpClient`."""

    api_key: str
    key_name: str


def policy_key(given: str | None) -> Key:
    """The key that was given, where "" is none, or else the environment's."""
    if given is None:
        return Key(api_key=os.environ.get(_VARIABLE, "").strip(), key_name=_VARIABLE)
    return Key(api_key=given)
