"""Reads a tool's JSON Schema: its type names, its references, and what each part of it allows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from rollgym.errors import InputError

Schema = dict[str, Any]

#: References multiply: thirty definitions that each use the next one twice stand for a billion parts.
MOST_PARTS = 10_000
MOST_LEVELS = 64

#: JSON Schema's types, and what BFCL's Python, Java and JavaScript tools call them. Case does not count.
_SPELLINGS = {
    "string": ("str", "char"),
    "integer": ("int", "byte", "short", "long", "bigint"),
    "number": ("float", "double"),
    "boolean": ("bool",),
    "array": ("list", "tuple", "set", "arraylist", "queue", "stack"),
    "object": ("dict", "hashmap", "hashtable"),
    "null": (),
    "any": ("",),
}
_TYPES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
#: A schema with no `type` is meant for the type that its keywords apply to.
_IMPLIED = {
    "object": {"properties", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}

DEFINITIONS = {"$defs", "definitions"}
#: The keywords that hold schemas by name, and those that hold a schema or a list of them.
_NAMED_PARTS = {"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS}
#: These apply to the value itself, and not to what it holds.
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_PARTS = {
    *_IN_PLACE,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
#: What an alternative no longer has.
_RESOLVED = {"$ref", "$id", "$anchor", "allOf", "anyOf", "oneOf", "const", "nullable", *DEFINITIONS}
_CIRCULAR = "has a $ref that leads back to itself for the same value; take that $ref out"


class ToolSchema:
    """The schema of one tool's arguments. Making one raises `InputError` if it cannot be understood."""

    def __init__(self, given: Mapping[str, Any], tool: str) -> None:
        self.tool = tool
        self._counts: Counter[str] = Counter()
        #: By its id, each part with a `$ref`, and the `$id`s of the parts that hold it.
        self._references: dict[int, tuple[Schema, tuple[str, ...]]] = {}
        self._targets: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._alternatives: dict[int, tuple[Any, list[Schema]]] = {}
        self._pairs: dict[tuple[int, int], Schema] = {}
        #: As it was given, but with JSON Schema's own names for the types.
        self.standard: Schema = self._standardised(given, 0, ())
        sizes: dict[int, int] = {}
        for part, _ in self._references.values():
            self._check_size(self._size_in_place(part, sizes, 0), 0)

    def alternatives(self, part: Any) -> list[Schema]:
        """The normal form of a part of `standard`: schemas of which a value must meet one.

        Each has one `type` at most, and no `$ref`, `allOf`, `anyOf`, `oneOf`, `const` or `nullable`.
        What it holds, such as its `properties`, is left as it is, so a recursive schema has one too.
        """
        return [one if "type" in one else _with_implied_type(one) for one in self._unfolded(part, ())]

    def count_part(self, task: str, level: int = 0) -> None:
        """Note one more step of a task that goes through the schema's parts, and refuse too many."""
        self._counts[task] += 1
        self._check_size(self._counts[task], level)

    def refusal(self, why: str) -> InputError:
        return InputError(f"tool {self.tool}: its schema {why}")

    def _check_size(self, parts: int, level: int) -> None:
        if parts > MOST_PARTS:
            raise self.refusal(f"has over {MOST_PARTS:,} parts once it is written out; simplify it")
        if level > MOST_LEVELS:
            raise self.refusal(f"is nested over {MOST_LEVELS} levels deep; flatten it")

    def _size_in_place(self, part: Any, sizes: dict[int, int], level: int) -> int:
        """How many parts a validator may go through for one value."""
        if not isinstance(part, dict):
            return 1
        if sizes.get(id(part)) == 0:
            raise self.refusal(_CIRCULAR)
        if id(part) not in sizes:
            self._check_size(0, level)
            sizes[id(part)] = 0
            inner: list[Any] = []
            map_parts({key: part[key] for key in _IN_PLACE & part.keys()}, lambda one, _: inner.append(one))
            if "$ref" in part:
                with suppress(InputError):  # it is refused where it is needed
                    inner.append(self._target(part))
            sizes[id(part)] = 1 + sum(self._size_in_place(one, sizes, level + 1) for one in inner)
        return sizes[id(part)]

    def _standardised(self, part: Mapping[str, Any], level: int, scope: tuple[str, ...]) -> Schema:
        self.count_part("read", level)
        if level and isinstance(part.get("$id"), str):
            scope = (*scope, part["$id"])
        copy = map_parts(part, lambda inner, _: self._standardised(inner, level + 1, scope))
        if "$ref" in copy:
            self._references[id(copy)] = copy, scope
        if "type" in copy:
            names = self._type_names(copy)
            if not names:
                del copy["type"]
            else:
                copy["type"] = names[0] if isinstance(copy["type"], str) else names
        return copy

    def _type_names(self, part: Mapping[str, Any]) -> list[str]:
        """Empty if any type will do."""
        given = part.get("type", [])
        names = []
        for name in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(name, str) or name.lower() not in _TYPES:
                raise self.refusal(f"has the unknown type {name!r:.60}; use one of {', '.join(_SPELLINGS)}")
            names.append(_TYPES[name.lower()])
        return [] if "any" in names else list(dict.fromkeys(names))

    def _unfolded(self, part: Any, following: tuple[int, ...]) -> list[Schema]:
        if not isinstance(part, dict):
            return [] if part is False else [{}]
        if id(part) in following:
            raise self.refusal(_CIRCULAR)
        if id(part) not in self._alternatives:
            # With the part itself, so that its id is not used again.
            self._alternatives[id(part)] = part, self._unfold(part, (*following, id(part)))
        return self._alternatives[id(part)][1]

    def _unfold(self, part: Schema, following: tuple[int, ...]) -> list[Schema]:
        self._check_size(0, len(following) - 1)
        if part.get("not") in ({}, True):  # which no value meets
            return []
        demands = [self._unfolded(one, following) for one in _listed(part.get("allOf"))]
        if "$ref" in part:
            demands.append(self._unfolded(self._target(part), following))
        for keyword in ("anyOf", "oneOf"):
            if options := _listed(part.get(keyword)):
                demands.append([one for option in options for one in self._unfolded(option, following)])
        found = self._by_type(part)
        for demand in demands:
            joined = (self._joined(first, second) for first in found for second in demand)
            found = [one for one in joined if one is not None]
        return [*found, {"type": "null"}] if part.get("nullable") is True else found

    def _by_type(self, part: Schema) -> list[Schema]:
        own = {keyword: value for keyword, value in part.items() if keyword not in _RESOLVED | {"type"}}
        if "const" in part:
            own["enum"] = [part["const"]]
        values = _listed(own.get("enum"))
        types = self._type_names(part) or list(dict.fromkeys(map(type_of, values)))
        if not types:
            return [own]
        if len(types) == 1 or not values:
            return [{"type": name, **own} for name in types]
        fitting = {name: [value for value in values if _common_type(name, type_of(value))] for name in types}
        return [{"type": name, **own, "enum": fitting[name]} for name in types if fitting[name]]

    def _joined(self, first: Schema, second: Schema) -> Schema | None:
        """What meets both schemas. None if nothing does."""
        self.count_part("join")
        joined = second | first
        for keyword in first.keys() & second.keys():
            ours, theirs = first[keyword], second[keyword]
            if ours == theirs:
                continue
            if keyword == "type":
                joined[keyword] = _common_type(ours, theirs)
            elif keyword == "enum":
                allowed = set(map(repr, _listed(theirs)))
                joined[keyword] = [value for value in _listed(ours) if repr(value) in allowed]
            elif keyword == "description":
                joined[keyword] = f"{ours} {theirs}"
            elif keyword == "required":
                joined[keyword] = list(dict.fromkeys(required(first) + required(second)))
            elif keyword in _NAMED_PARTS and isinstance(ours, dict) and isinstance(theirs, dict):
                shared = {name: self._both(ours[name], theirs[name]) for name in ours if name in theirs}
                joined[keyword] = ours | theirs | shared
            elif keyword in ("items", "additionalProperties"):
                joined[keyword] = self._both(ours, theirs)
        if "if" in first and "if" in second:  # each has its own branches, so the second is kept apart
            kept = {keyword: second[keyword] for keyword in ("if", "then", "else") if keyword in second}
            for branch in ("then", "else"):
                joined[branch] = self._both(first.get(branch, True), kept)
        if joined.get("type", "any") is None or joined.get("enum") == []:
            return None
        return joined

    def _both(self, first: Any, second: Any) -> Schema:
        """The same object each time, since a recursion is known by meeting the same parts again."""
        return self._pairs.setdefault((id(first), id(second)), {"allOf": [first, second]})

    def _target(self, part: Schema) -> Any:
        _, scope = self._references.get(id(part), (part, ()))
        if (key := (str(part["$ref"]), scope)) not in self._targets:
            self._targets[key] = self._look_up(*key)
        return self._targets[key]

    def _look_up(self, reference: str, scope: tuple[str, ...]) -> Any:
        import referencing.exceptions
        import referencing.jsonschema

        latest = referencing.jsonschema.DRAFT202012
        try:
            draft = referencing.jsonschema.specification_with(self.standard.get("$schema", ""), latest)
            # With an empty registry, a `$ref` to a URL is not fetched.
            resolver = referencing.Registry().resolver_with_root(draft.create_resource(self.standard))
            for name in scope:
                resolver = resolver.in_subresource(latest.create_resource({"$id": name}))
            return resolver.lookup(reference).contents
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            raise self.refusal(f"must hold its $ref {reference!r:.200}, and does not") from None


def map_parts(schema: Mapping[str, Any], change: Callable[[Schema, str], Any]) -> Schema:
    """A copy in which each schema that this one holds is `change(it, the keyword that holds it)`."""

    def changed(value: Any, keyword: str) -> Any:
        return change(value, keyword) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_PARTS and isinstance(value, dict):
            copy[keyword] = {name: changed(one, keyword) for name, one in value.items()}
        elif keyword in _PARTS and isinstance(value, list | tuple):
            copy[keyword] = [changed(one, keyword) for one in value]
        elif keyword in _PARTS:
            copy[keyword] = changed(value, keyword)
    return copy


def has_parts(schema: Mapping[str, Any]) -> bool:
    """Whether it holds another schema that says anything."""
    parts: list[Schema] = []
    map_parts(schema, lambda part, _: parts.append(part))
    return any(parts)


def named(schema: Mapping[str, Any], keyword: str = "properties") -> Schema:
    """What a keyword holds by name. Nothing checks that a server's or an agent's schema is well formed."""
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def required(schema: Mapping[str, Any]) -> list[str]:
    return [name for name in _listed(schema.get("required")) if isinstance(name, str)]


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def takes_null(schema: Mapping[str, Any]) -> bool:
    """Whether null is allowed beside the schema's `type`, in OpenAPI's way or as the default."""
    return schema.get("nullable") is True or schema.get("default", ...) is None


def faults(schema: Schema, arguments: dict[str, Any]) -> Iterator[Any]:
    """jsonschema's errors for these arguments."""
    import jsonschema
    import referencing

    kind = _taking_null(jsonschema.validators.validator_for(schema))
    yield from kind(schema, registry=referencing.Registry()).iter_errors(arguments)


def malformation(schema: Schema) -> str | None:
    """Why this is no JSON Schema, if it is none."""
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        return error.message
    except (AttributeError, TypeError, RecursionError, re.error) as error:
        return str(error)
    return None


@cache
def _taking_null(kind: Any) -> Any:
    import jsonschema

    def sparing(check: Callable[..., Any]) -> Callable[..., Any]:
        def spared(validator: Any, rule: Any, value: Any, schema: Schema) -> Any:
            return () if value is None and takes_null(schema) else check(validator, rule, value, schema)

        return spared

    checks = {keyword: sparing(kind.VALIDATORS[keyword]) for keyword in ("type", "enum")}
    return jsonschema.validators.extend(kind, checks)  # type: ignore[no-untyped-call]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _common_type(first: str, second: str) -> str | None:
    if {first, second} == {"integer", "number"}:
        return "integer"
    return first if first == second else None


def _with_implied_type(schema: Schema) -> Schema:
    for name, keywords in _IMPLIED.items():
        if not keywords.isdisjoint(schema):
            return {"type": name, **schema}
    return schema
