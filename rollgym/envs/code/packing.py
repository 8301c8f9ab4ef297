"""Unpacks tests that a data set stores as text."""

import base64
import io
import pickle
import re
import zlib
from typing import Any

from rollgym.data.columns import unpack
from rollgym.data.repeated_keys import RepeatedKey, unique_dict
from rollgym.envs.code import values
from rollgym.errors import InputError, first_line

_JSON = re.compile(r'\s*(?:[\[{]|"(?!""))')
_ZLIB_IN_BASE64 = re.compile(r"e[AFJN][A-Za-z0-9+/]{10,}={0,2}\s*")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"the pickle asks for {module}.{name}, and only text is allowed")


def unpacked(value: Any) -> Any:
    """Through any layers of JSON, Python literals and LiveCodeBench's compression. Source stays text."""
    while isinstance(value, str):
        if _JSON.match(value):
            value = _parse(value)
        elif _ZLIB_IN_BASE64.fullmatch(value):
            value = _inflate(value)
        else:
            break
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(text: str) -> Any:
    try:
        return values.loads(text, object_pairs_hook=unique_dict)
    except RepeatedKey:
        raise
    except (ValueError, RecursionError) as error:
        if (literal := unpack(text)) is text:
            raise InputError(f"not valid JSON ({first_line(error)}): {text[:60]!r}") from None
        return literal


def _inflate(text: str) -> Any:
    try:
        return _DataOnly(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"compressed tests cannot be read: {first_line(error)}") from None
