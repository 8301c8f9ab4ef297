"""Gives the arguments that a model wrote without quotes the types that their tool's schema wants."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

from rollgym.data.bounds import is_too_deep
from rollgym.formats.values import Malformed, read_literal
from rollgym.tools.schemas import Schema, ToolSchema, faults, malformation, named, takes_null, type_of

#: JSON Schema's names of types. Empty where a schema does not say.
Types = frozenset[str]
#: With these, one argument's type may depend on the others.
_CONDITIONS = ("if", "not", "dependentSchemas", "dependencies")
_MOST_READINGS = 32
#: A validator's time can double with each level of a value, and the model chooses the value.
_MOST_LEVELS = 6


class Bare(NamedTuple):
    """A value as it was written, with nothing to tell "7" from 7."""

    text: str


class _Branch(NamedTuple):
    """The types of the arguments in one of the forms that a call may have."""

    by_name: dict[str, Types]
    by_pattern: list[tuple[re.Pattern[str], Types]]
    others: Types

    def of(self, key: str) -> Types:
        matching = [types for pattern, types in self.by_pattern if pattern.search(key)]
        if key not in self.by_name and not matching:
            return self.others
        return self.by_name.get(key) or Types().union(*matching)


class ArgumentTypes:
    """What one tool's schema says of its arguments' types, worked out once."""

    def __init__(self, schema: ToolSchema) -> None:
        self.schema = schema.standard
        forms = list(_forms(schema, schema.standard, set()))
        self._branches = [_branch(schema, form) for form in forms]
        #: The types of the arguments that the schema names.
        self.by_name: dict[str, Types] = {}
        for branch in self._branches:
            self.by_name |= {key: self._in_any_branch(key) for key in branch.by_name.keys() - self.by_name}
        conditional = len(forms) > 1 or any(keyword in form for form in forms for keyword in _CONDITIONS)
        mixed = any(len(types - {"null"}) > 1 for types in self.by_name.values())
        self._can_decide = (conditional or mixed) and malformation(self.schema) is None

    def of(self, key: str) -> Types:
        return self.by_name[key] if key in self.by_name else self._in_any_branch(key)

    def typed(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, with a value for each `Bare` one.

        Where the text and the value that it spells both have a right type, the rest of the schema decides,
        and after that the value wins.
        """
        readings = [
            _readings(value.text, self.of(key)) if isinstance(value, Bare) else [value]
            for key, value in written.items()
        ]
        calls = [dict(zip(written, one, strict=True)) for one in islice(product(*readings), _MOST_READINGS)]
        if len(calls) > 1 and self._can_decide and not is_too_deep(calls[0], _MOST_LEVELS):
            return next(filter(self._allows, calls), calls[0])
        return calls[0]

    def _in_any_branch(self, key: str) -> Types:
        return Types().union(*(branch.of(key) for branch in self._branches))

    def _allows(self, arguments: dict[str, Any]) -> bool:
        try:
            return next(faults(self.schema, arguments), None) is None
        except Exception:  # such as a broken $ref deep in the schema, which is for the tool to report
            return False


def _forms(schema: ToolSchema, part: Any, seen: set[int]) -> Iterator[Schema]:
    """The alternatives of a schema, and those that hold under one of its conditions."""
    if id(part) in seen:
        return
    seen.add(id(part))
    for form in schema.alternatives(part):
        yield form
        dependent = named(form, "dependentSchemas") | named(form, "dependencies")
        for branch in (form.get("then"), form.get("else"), *dependent.values()):
            if isinstance(branch, dict):
                yield from _forms(schema, branch, seen)


def _branch(schema: ToolSchema, form: Schema) -> _Branch:
    def types(part: Any) -> Types:
        schema.count_part("type")
        alternatives = schema.alternatives(part)
        if not all("type" in one for one in alternatives):
            return Types()
        return Types(one["type"] for one in alternatives) | {
            "null" for one in alternatives if takes_null(one)
        }

    by_pattern = []
    for pattern, part in named(form, "patternProperties").items():
        with suppress(re.error):  # JavaScript has patterns that Python cannot read
            by_pattern.append((re.compile(pattern), types(part)))
    others = form.get("additionalProperties", form.get("unevaluatedProperties"))
    return _Branch({key: types(part) for key, part in named(form).items()}, by_pattern, types(others))


def _readings(text: str, types: Types) -> list[Any]:
    """What bare text may stand for, the likelier first. It stays text unless it spells one of the `types`."""
    if types == {"string"}:
        return [text]
    try:
        value, end = read_literal(text, 0)
    except Malformed:
        return [text]
    if text[end:].strip() or isinstance(value, str):
        return [text]
    found = type_of(value)
    if not types or "string" in types:
        fits = not types or found in types or (found == "integer" and "number" in types)
        return [value, text] if fits and text.strip() not in ("NaN", "Infinity", "-Infinity") else [text]
    if found == "number" and "integer" in types and "number" not in types and value.is_integer():
        return [int(value)]
    if found in types or (found in ("integer", "number") and types & {"integer", "number"}):
        return [value]
    return [text]


#: For a call to a tool that is not known.
NO_TYPES = ArgumentTypes(ToolSchema({}, ""))
