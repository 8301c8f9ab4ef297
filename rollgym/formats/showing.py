"""Gets a tool's schema into the prompt, also under a template that writes only some of its keywords.

Most templates write a schema whole, and get it as it is. Others pick out `type`, `properties` and a few more,
and would show a `$ref` or an `anyOf` as "any". They get it written out, and whatever they still leave out of
an argument is added to its description. What a template leaves out is found by rendering it.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from rollgym.errors import InputError
from rollgym.formats.pieces import KEY, NAME, OTHER_KEY, TEXT, VALUE
from rollgym.formats.template import ASKING, ChatTemplate, ToolDescription
from rollgym.formats.written_out import written_out
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.schemas import Schema, ToolSchema, has_parts, map_parts, named, required

#: The marks count up from here, so that none is part of another or of the template's own text.
_FIRST_MARK = 7_320_001
_EVERY_KEYWORD = {
    "type": "object",
    "properties": {
        KEY: {"anyOf": [{"$ref": "#/$defs/Part"}, {"type": "array", "items": {"enum": [1]}}]},
        OTHER_KEY: {"type": "object", "properties": {KEY: {"allOf": [{"type": "string"}]}}},
    },
    "oneOf": [{"required": [KEY]}],
    "additionalProperties": {"type": "string"},
    "$defs": {"Part": {"type": "string"}},
}


class Showing:
    """What one template must be given, for the model to see a tool's schema."""

    def __init__(self, tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> None:
        self._template = ChatTemplate(tokenizer, (), arguments)
        # Tools that differ by task still have many arguments in common.
        self._argument = lru_cache(1024)(self._shown_argument)

    def tool(self, description: str, schema: ToolSchema) -> ToolDescription:
        """Raises `InputError` if the template has no place for the schema."""
        if self._writes_schemas_whole:
            return ToolDescription(schema.tool, description, schema.standard)
        whole = written_out(schema)
        shown, left_out = dict(whole), {}
        if self._writes_arguments:
            try:
                arguments = {key: self._argument(json.dumps(part)) for key, part in named(whole).items()}
            except InputError as error:
                raise InputError(f"tool {schema.tool}: its schema cannot be shown: {error}") from None
            shown |= {"properties": arguments} if arguments else {}
            left_out = self._left_out_of_root(whole)
        elif named(whole) or has_parts(whole):
            left_out = whole
        if left_out and not self._writes_descriptions:
            raise InputError(
                f"tool {schema.tool}: the chat template of {self._template.tokenizer.name} shows neither its "
                "arguments nor its description, so the model could not know how to call it; use one that does"
            )
        if left_out:
            description = f"{description} JSON Schema of the arguments: {_json(left_out)}".lstrip()
        # An equal schema keeps the order of its keys, which some templates follow.
        return ToolDescription(
            schema.tool, description, schema.standard if shown == schema.standard else shown
        )

    @cached_property
    def _writes_schemas_whole(self) -> bool:
        with suppress(InputError):
            return not self._lacks(_EVERY_KEYWORD, self._render)
        return False

    @cached_property
    def _writes_arguments(self) -> bool:
        """Whether it shows each argument's name, type and description."""
        text, flag = (
            self._render_one({"type": kind, "description": VALUE}) for kind in ("string", "boolean")
        )
        return KEY in text and VALUE in text and text != flag

    @cached_property
    def _writes_descriptions(self) -> bool:
        return TEXT in self._render_one({"type": "string"})

    def _left_out_of_root(self, whole: Schema) -> Schema:
        """The arguments that are not shown at all, and the rules that belong to no one argument."""
        rules = {keyword: value for keyword, value in whole.items() if has_parts({keyword: value})}
        rules.pop("properties", None)
        if rules and not self._lacks({"type": "object", "properties": {}, **rules}, self._render):
            rules = {}
        if skipped := {key: part for key, part in named(whole).items() if self._skips(key)}:
            rules |= {"properties": skipped, "required": [key for key in required(whole) if key in skipped]}
        return rules

    def _shown_argument(self, as_json: str) -> Schema:
        whole = json.loads(as_json)
        if not isinstance(whole, dict):
            return {}
        shown, notes = dict(whole), []
        if "default" in shown and not self._takes(shown):  # one joins it to its own text, as if it were text
            notes.append(f"Default: {_json(shown.pop('default'))}.")
        if shown.get("nullable") and self._ignores(shown, "nullable"):
            notes.append("May be null.")
        if not self._is_shown(shown):
            rules = {keyword: value for keyword, value in whole.items() if keyword != "description"}
            notes = [f"JSON Schema: {_json(rules)}"]
            shown = self._with_plain_items(shown)
        if notes:
            shown["description"] = " ".join([str(shown.get("description") or ""), *notes]).lstrip()
        return shown

    def _is_shown(self, argument: Schema) -> bool:
        if self._lacks(argument, self._render_one) or any(map(self._skips, _field_names(argument))):
            return False
        return not (argument.get("items") and self._ignores(argument, "items"))

    def _with_plain_items(self, argument: Schema) -> Schema:
        """A template may give up on long items, and show "any" where it could have shown "object"."""
        items = named(argument, "items")
        if named(items) and "type" in items and self._ignores(argument, "items"):
            return argument | {"items": {"type": items["type"]}}
        return argument

    def _skips(self, name: str) -> bool:
        """Some templates take a field that is called `type` or `description` for the keyword."""
        if f"'{name}'" not in self._template.source and f'"{name}"' not in self._template.source:
            return False
        return VALUE not in self._render_one({"type": "string", "description": VALUE}, name)

    def _ignores(self, argument: Schema, keyword: str) -> bool:
        without = {other: value for other, value in argument.items() if other != keyword}
        return self._render_one(argument) == self._render_one(without)

    def _takes(self, argument: Schema) -> bool:
        with suppress(InputError):
            return bool(self._render_one(argument))
        return False

    def _lacks(self, schema: Schema, render: Callable[[Schema], str]) -> bool:
        """Whether a field's name, a description, a listed value or a whole part is missing from a render."""
        marks = count(_FIRST_MARK)
        text = render(_marked(schema, "properties", marks))
        return any(str(mark) not in text for mark in range(_FIRST_MARK, next(marks)))

    def _render_one(self, argument: Schema, name: str = KEY) -> str:
        return self._render({"type": "object", "properties": {name: argument}, "required": [name]})

    def _render(self, schema: Schema) -> str:
        tools = [ToolDescription(NAME, TEXT, schema)]
        return ChatTemplate(self._template.tokenizer, tools, self._template.arguments).render([ASKING])


def _marked(schema: Schema, held_by: str, marks: Iterator[int]) -> Schema:
    """A copy with a number of its own in each thing that the model should see."""
    copy = map_parts(schema, lambda part, keyword: _marked(part, keyword, marks))
    if fields := named(copy):
        copy["properties"] = {f"{name}{next(marks)}": part for name, part in fields.items()}
    if isinstance(values := copy.get("enum"), list) and values:
        copy["enum"] = [*values, f"v{next(marks)}" if isinstance(values[0], str) else next(marks)]
    # A field's name stands for its type, and an array's type for its items. Other parts need a mark.
    if copy.get("description") or held_by not in ("properties", "items"):
        copy["description"] = f"{copy.get('description', '')}{next(marks)}"
    return copy


def _field_names(schema: Schema) -> list[str]:
    names = list(named(schema))
    map_parts(schema, lambda part, _: names.extend(_field_names(part)))
    return names


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
