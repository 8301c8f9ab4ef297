"""Reads a settings file, which is YAML or JSON."""

import re
from pathlib import Path
from typing import Any

import yaml

from rollgym.data import bounds
from rollgym.data.json_rows import RepeatedKey, check_unique, load_json
from rollgym.data.paths import read_text
from rollgym.errors import InputError, first_line

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 0100 as 64, and 1:30 as 90.
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[0-9_]+|[0-9_]+:.*)")
# Spellings that nobody means as text, and that a flag would not take.
_ONLY_A_NUMBER = re.compile(r"[-+]?(0x[0-9a-f_]+|0b[01_]+|\.inf)", re.I)


class _Loader(yaml.SafeLoader):
    """Leaves as text what YAML would turn into something that was not typed."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and self.is_text(tag.removeprefix(_TAG), value):
            return f"{_TAG}str"
        return tag

    def is_text(self, type_name: str, value: str) -> bool:
        return type_name in ("timestamp", "value") or bool(_OCTAL_OR_BASE_60.fullmatch(value))


class _TextLoader(_Loader):
    def is_text(self, type_name: str, value: str) -> bool:
        return type_name not in ("null", "merge") and not _ONLY_A_NUMBER.fullmatch(value)


def read_mapping(path: Path, *, typed: bool = True) -> dict[str, Any]:
    """Without `typed`, YAML's numbers and booleans stay as they were spelled, such as `1.10` and `No`."""
    settings = read_document(path, typed=typed)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must be a mapping of names to values")
    return settings


def read_document(path: Path, *, typed: bool = True) -> Any:
    """As `read_mapping`, for a file that may hold a list too."""
    text = read_text(path)
    try:
        settings = _parse(text, _Loader if typed else _TextLoader) or {}
        if isinstance(settings, dict | list) and bounds.is_too_deep(settings):
            raise RecursionError
    except RecursionError:
        raise InputError(f"{path}: the settings are nested over the limit of {bounds.DEPTH} levels") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: not valid YAML: {first_line(error)}") from None
    return settings


def _parse(text: str, loader_class: type[_Loader]) -> Any:
    try:
        return load_json(text)  # YAML refuses JSON that is indented with tabs
    except RepeatedKey:
        raise
    except ValueError:
        pass
    loader = loader_class(text)
    root = loader.get_single_node()
    if root is None:
        return None
    # Before any value is built, since merge keys are written out as that happens.
    _check(root, loader, {})
    return loader.construct_document(root)


def _check(node: yaml.Node, loader: _Loader, sizes: dict[yaml.Node, int]) -> int:
    """Checks a node's keys and size. Returns about how many characters it has with its aliases written out.

    An alias is its anchor's own node, so with `sizes` each is visited once.
    """
    if node in sizes:
        return sizes[node]
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        _check_keys(node, loader)
        children = [child for pair in node.value for child in pair]
    sizes[node] = 1 + sum(_check(child, loader, sizes) for child in children)
    if sizes[node] > bounds.SMALL_FILE_CHARACTERS:
        raise InputError(
            f"with its aliases written out, the value on line {node.start_mark.line + 1} "
            f"is over the limit of {bounds.SMALL_FILE_CHARACTERS:,} characters"
        )
    return sizes[node]


def _check_keys(mapping: yaml.MappingNode, loader: _Loader) -> None:
    """A key may still override one that `<<` merges in."""
    nodes = [
        key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge"
    ]
    keys = [loader.construct_object(node) for node in nodes]
    try:
        check_unique(keys)
    except RepeatedKey as error:
        marks = [node.start_mark for node, key in zip(nodes, keys, strict=True) if key == error.key]
        raise yaml.MarkedYAMLError(problem=str(error), problem_mark=marks[1]) from None
