"""Takes NumPy's arrays and scalars apart, and rebuilds them. NumPy is imported only when one comes."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any


def dtype_text(kind: Any) -> str:
    return repr(import_module("numpy.lib.format").dtype_to_descr(kind))


def dtype(text: str) -> Any:
    return import_module("numpy.lib.format").descr_to_dtype(import_module("ast").literal_eval(text))


def scalar_parts(value: Any) -> tuple[Any, ...]:
    return _whole(import_module("numpy").asarray(value))


def scalar(*whole: Any) -> Any:
    return _from_whole(*whole)[()]


def masked_parts(array: Any) -> tuple[Any, ...]:
    return _whole(array.data), _whole(import_module("numpy.ma").getmaskarray(array))


def masked(data: Sequence[Any], mask: Sequence[Any]) -> Any:
    return import_module("numpy.ma").MaskedArray(_from_whole(*data), _from_whole(*mask))


def parts(array: Any) -> tuple[Any, ...]:
    return array.shape, dtype_text(array.dtype), type(array).__name__


def empty(shape: tuple[int, ...], kind: str, subclass: str) -> Any:
    numpy = import_module("numpy")
    array = numpy.zeros(shape, dtype(kind))
    return array.view(getattr(numpy, subclass)) if subclass in ("matrix", "recarray") else array


def contents(array: Any) -> Sequence[Any]:
    if array.dtype.hasobject:
        items: list[Any] = import_module("numpy").asarray(array).ravel().tolist()
        return items
    return array.shape, array.tobytes()


def fill(array: Any, items: Sequence[Any]) -> None:
    numpy = import_module("numpy")
    if array.dtype.hasobject:
        for index, item in zip(numpy.ndindex(array.shape), items, strict=True):
            array[index] = item
        return
    shape, data = items
    if array.shape != shape:
        array.shape = shape
    if array.nbytes:
        array[...] = numpy.frombuffer(data, array.dtype, array.size).reshape(shape)


def _whole(array: Any) -> tuple[Any, ...]:
    return parts(array), tuple(contents(array))


def _from_whole(form: tuple[Any, ...], items: Sequence[Any]) -> Any:
    array = empty(*form)
    fill(array, items)
    return array
