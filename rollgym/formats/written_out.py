"""Writes a tool's schema out in the few keywords that every chat template follows.

References are replaced by what they point to, `allOf` is merged, `const` is an `enum`, and each part that has
a type names it. `Address | None` comes out as the address's own schema, with `"nullable": true`.
"""

import json
from collections.abc import Sequence
from typing import Any

from rollgym.tools.schemas import Schema, ToolSchema, map_parts, named, required

MOST_CHARACTERS = 1_000_000
#: What a part says of its value, whichever alternative that meets.
_ANNOTATIONS = ("description", "default", "title", "examples")

#: The ids of the parts that an alternative holds. To meet the same ones within themselves is a recursion.
_Parts = frozenset[int]


def written_out(schema: ToolSchema) -> Schema:
    """The whole schema. If it has several forms, `properties` has the arguments of them all."""
    writer = _Writer(schema)
    forms = [form for form in schema.alternatives(schema.standard) if form.get("type", "object") == "object"]
    if len(forms) <= 1:
        return writer.alternative(forms[0], ()) if forms else {}
    arguments: dict[str, dict[int, Any]] = {}
    for form in forms:
        for key, part in named(form).items():
            arguments.setdefault(key, {})[id(part)] = part
    always = [key for key in required(forms[0]) if all(key in required(form) for form in forms)]
    joined = {key: {"anyOf": list(parts.values())} for key, parts in arguments.items()}
    whole = writer.alternative({"type": "object", "properties": joined, "required": always}, ())
    return whole | {"anyOf": [writer.alternative(form, ()) for form in forms]}


class _Writer:
    def __init__(self, schema: ToolSchema) -> None:
        self._schema, self._characters = schema, 0

    def part(self, part: Schema, outer: Sequence[_Parts]) -> Schema:
        alternatives = self._schema.alternatives(part)
        found = {json.dumps(one): one for one in (self.alternative(each, outer) for each in alternatives)}
        own = {keyword: part[keyword] for keyword in _ANNOTATIONS if keyword in part}
        return _as_one(list(found.values()), own)

    def alternative(self, alternative: Schema, outer: Sequence[_Parts]) -> Schema:
        self._schema.count_part("write", len(outer))
        held: list[int] = []
        own = map_parts(alternative, lambda part, _: held.append(id(part)))
        self._characters += len(json.dumps(own))
        if self._characters > MOST_CHARACTERS:
            raise self._schema.refusal(
                f"has over {MOST_CHARACTERS:,} characters once its references are written out; simplify it"
            )
        if (parts := frozenset(held)) and parts in outer:
            written = _repeated(alternative)
        else:
            written = map_parts(alternative, lambda part, _: self.part(part, (*outer, parts)))
        if not isinstance(written.get("required", []), list):  # an old draft has it as a field's own flag
            del written["required"]
        return written


def _repeated(alternative: Schema) -> Schema:
    """Stands for a part within itself."""
    kind = alternative.get("type", "value")
    fields = f" with {', '.join(named(alternative))}" if named(alternative) else ""
    said = f"{alternative.get('description', '')} Like the enclosing {kind}{fields}.".lstrip()
    return {"type": kind, "description": said} if "type" in alternative else {"description": said}


def _as_one(alternatives: list[Schema], own: Schema) -> Schema:
    """One schema for them all. `own` holds the annotations of the part that they come from."""
    others = [one for one in alternatives if one.get("type") != "null"]
    if not others:
        return alternatives[0] if alternatives else {"not": {}}
    joined = dict(others[0]) if len(others) == 1 else _union(others, own)
    if len(others) < len(alternatives):
        joined["nullable"] = True
    # Or a template may take the other keywords for the object's fields.
    if joined.get("type") == "object" and joined.keys() - {"type", "description"}:
        joined.setdefault("properties", {})
    return joined


def _union(alternatives: list[Schema], own: Schema) -> Schema:
    options = [_without(one, own) for one in alternatives]
    types = list(dict.fromkeys(one.get("type") for one in options))
    joined = dict(own)
    if None not in types:
        joined["type"] = types[0] if len(types) == 1 else types
    if all(isinstance(one.get("enum"), list) for one in options):
        joined["enum"] = [value for one in options for value in one["enum"]]
    if any(one.keys() - joined.keys() for one in options):
        joined["anyOf"] = options
    return joined


def _without(alternative: Schema, own: Schema) -> Schema:
    """Without the annotations that it has from the whole."""
    rest = {keyword: value for keyword, value in alternative.items() if own.get(keyword, ...) != value}
    if "description" in own and "description" in rest:
        rest["description"] = str(rest["description"]).removeprefix(f"{own['description']} ")
    return rest
