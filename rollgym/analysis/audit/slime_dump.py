"""Reads what slime's --save-debug-rollout-data wrote. Nothing that the pickle names is imported."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollgym.data.rows import Row
from rollgym.errors import InputError, first_line

_STORAGES = {
    "Long": "<i8",
    "Int": "<i4",
    "Byte": "u1",
    "Bool": "?",
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
}


class _Inert:
    """Stands for any class or function, and takes whatever a pickle does to it."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_dump(path: Path) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            [root] = (
                name.removesuffix("data.pkl") for name in archive.namelist() if name.endswith("/data.pkl")
            )
            with archive.open(f"{root}data.pkl") as file:
                samples = _Unpickler(file).load()["samples"]
            for number, sample in enumerate(samples):
                fields = {name: _vector(value, archive, root) for name, value in sample.items()}
                yield Row(f"{path}, sample {number}", fields)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path}: not a rollout dump of slime's: {first_line(error)}") from None


def _vector(value: Any, archive: zipfile.ZipFile, root: str) -> Any:
    """A tensor of one dimension as a list, and anything else as it is."""
    if type(value).__name__ != "_rebuild_tensor_v2":
        return value
    (_, storage, key, *_), offset, shape, strides, *_ = value.arguments
    if len(shape) != 1 or (kind := _STORAGES.get(storage.__name__.removesuffix("Storage"))) is None:
        return value
    stored = np.frombuffer(archive.read(f"{root}data/{key}"), kind)
    return stored[offset :: strides[0] or 1][: shape[0]].tolist()
