"""A tool's arguments: their JSON Schema, and the check of what a model passes."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from rollgym.data import bounds
from rollgym.errors import InputError, first_line
from rollgym.tools.schemas import (
    DEFINITIONS,
    Schema,
    ToolSchema,
    faults,
    has_parts,
    malformation,
    named,
    takes_null,
)

_REQUIRED = inspect.Parameter.empty
#: A string with any other keyword has a rule, which the model can only learn from the schema.
_PLAIN_KEYWORDS = {"type", "description", "title", "default", "examples"}


class Documentation(NamedTuple):
    #: The docstring without those descriptions.
    rest: str
    arguments: dict[str, str]


def split_docstring(function: Callable[..., Any]) -> Documentation:
    """Read the descriptions of a function's arguments from its docstring.

    It may be in Google's, NumPy's or Sphinx's style.
    """
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return Documentation(text, {})
    import docstring_parser

    parsed, names = docstring_parser.parse(text), inspect.signature(function).parameters
    entries = [entry for entry in parsed.params if entry.arg_name in names and entry.description]
    if not entries:
        return Documentation(text, {})
    parsed.meta = [entry for entry in parsed.meta if entry not in entries]
    arguments = {entry.arg_name: " ".join(str(entry.description).split()) for entry in entries}
    return Documentation(docstring_parser.compose(parsed).strip(), arguments)


class BadArguments(Exception):
    """What is wrong with a call, in words for the model."""


class Arguments(ABC):
    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        """The keywords to call the function with. Raises `BadArguments`."""

    @cached_property
    def text_argument(self) -> str | None:
        """The name of the argument, if there is only one and it takes any string."""
        rest = {key: value for key, value in self.schema.items() if key not in ("properties", *DEFINITIONS)}
        if "$ref" in rest or has_parts(rest):  # which may name more arguments
            return None
        match list(named(self.schema).items()):
            case [(str(name), {"type": "string"} as rules)] if rules.keys() <= _PLAIN_KEYWORDS:
                return name
        return None


class UncheckedArguments(Arguments):
    """The arguments of a server's tool, which the server checks."""

    def __init__(self, schema: Schema, tool: str) -> None:
        self._schema = ToolSchema(schema, tool).standard

    @property
    def schema(self) -> Schema:
        return self._schema

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        _check_depth(given)
        return given


class SchemaArguments(Arguments):
    """Declared by a JSON Schema, and passed to the function as keywords."""

    def __init__(self, schema: Schema, function: Callable[..., Any], tool: str) -> None:
        read = ToolSchema(schema if isinstance(schema, Mapping) else {}, tool)
        if why := malformation(read.standard):
            raise InputError(f"tool {tool}: `parameters` is no JSON Schema: {why}")
        forms = read.alternatives(read.standard)
        if {form.get("type") for form in forms} != {"object"}:
            raise InputError(f'tool {tool}: `parameters` must be a JSON Schema with "type": "object"')
        self._schema, self._tool = read.standard, tool
        self._signature = inspect.signature(function)
        try:
            self._bind({key: None for form in forms for key in named(form)})
        except TypeError as error:
            raise InputError(f"tool {tool}: its function does not fit `parameters`: {error}") from None

    @property
    def schema(self) -> Schema:
        return self._schema

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        import jsonschema
        import referencing.exceptions

        _check_depth(given)
        try:
            fault = jsonschema.exceptions.best_match(faults(self._schema, given))
        except referencing.exceptions.Unresolvable as error:
            raise InputError(f"tool {self._tool}: `parameters` must hold its $ref {error.ref}") from None
        if fault is not None:
            raise BadArguments(f"{fault.message} - at `{fault.json_path}`")
        try:
            self._bind(given)  # most schemas allow further keys, which the function may not take
        except TypeError as error:
            raise BadArguments(error) from None
        return given

    def _bind(self, keywords: Mapping[str, Any]) -> None:
        instance = [None] if "self" in self._signature.parameters else []
        self._signature.bind(*instance, **keywords)


class Parameter(NamedTuple):
    name: str
    hint: Any
    default: Any
    description: str | None


class SignatureArguments(Arguments):
    """Declared by the function's annotations."""

    def __init__(self, parameters: list[Parameter], tool: str) -> None:
        self._parameters, self._tool = parameters, tool

    def __reduce__(self) -> tuple[Any, ...]:
        """Built anew, since Ray's pickler copies a generated `Struct` without its fields."""
        return type(self), (self._parameters, self._tool)

    @abstractmethod
    def _whole_schema(self) -> Schema: ...

    @cached_property
    def schema(self) -> Schema:
        whole = self._whole_schema()
        properties = whole["properties"]
        for parameter in self._parameters:
            if parameter.description and parameter.name in properties:
                properties[parameter.name].setdefault("description", parameter.description)
        schema = {"type": "object", "properties": properties, "required": whole.get("required", [])}
        if whole.get("$defs"):
            schema["$defs"] = whole["$defs"]
        return schema

    @cached_property
    def text_argument(self) -> str | None:
        hints = [parameter.hint for parameter in self._parameters]
        bare = [get_args(hint)[0] if get_origin(hint) is Annotated else hint for hint in hints]
        return super().text_argument if bare == [str] else None

    @cached_property
    def _none_by_default(self) -> set[str]:
        """Arguments such as `city: str = None`, whose type alone would refuse their own default."""
        return {name for name, rules in named(self.schema).items() if takes_null(rules)}

    def _without_default_nones(self, given: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in given.items() if v is not None or k not in self._none_by_default}

    def _not_json(self, error: Exception) -> InputError:
        return InputError(f"tool {self._tool}: an argument's type has no JSON form: {first_line(error)}")


class MsgspecArguments(SignatureArguments):
    def __init__(self, parameters: list[Parameter], tool: str) -> None:
        super().__init__(parameters, tool)
        fields: list[Any] = [
            (name, hint) if default is _REQUIRED else (name, hint, default)
            for name, hint, default, _ in parameters
        ]
        self._struct = msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)

    def _whole_schema(self) -> Schema:
        try:
            definitions = msgspec.json.schema(self._struct)["$defs"]
        except TypeError as error:
            raise self._not_json(error) from None
        return {**definitions.pop(self._struct.__name__), "$defs": definitions}

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        given = self._without_default_nones(given)
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._struct, strict=False))
        except msgspec.ValidationError as error:
            raise BadArguments(error) from None


class PydanticArguments(SignatureArguments):
    """For a signature that uses pydantic, which the user has therefore imported already."""

    def __init__(self, parameters: list[Parameter], tool: str) -> None:
        import pydantic

        super().__init__(parameters, tool)
        # Under aliases, since an argument may be called `json` or `copy`, as a model's methods are.
        fields: dict[str, Any] = {
            f"argument_{name}": (
                Annotated[hint, pydantic.Field(alias=name)],
                ... if default is _REQUIRED else default,
            )
            for name, hint, default, _ in parameters
        }
        try:
            self._model = pydantic.create_model("ToolArguments", __config__={"extra": "forbid"}, **fields)
        except pydantic.PydanticUserError as error:
            raise self._not_json(error) from None

    def _whole_schema(self) -> Schema:
        from pydantic.json_schema import GenerateJsonSchema

        class WithoutTitles(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: Any) -> bool:
                return False

        schema: Schema = self._model.model_json_schema(schema_generator=WithoutTitles)
        return schema

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        import pydantic

        try:
            # As JSON, so that a strict model takes a date as text.
            checked = self._model.model_validate_json(json.dumps(self._without_default_nones(given)))
        except pydantic.ValidationError as error:
            wrong = (f"{e['msg']} - at `{'.'.join(map(str, ('$', *e['loc'])))}`" for e in error.errors())
            raise BadArguments("; ".join(wrong)) from None
        return {name.removeprefix("argument_"): value for name, value in checked}


def signature_arguments(function: Callable[..., Any], tool: str) -> Arguments:
    hints = get_type_hints(function, include_extras=True)
    if hints.get("return") in (bytes, bytearray):
        raise InputError(f"tool {tool} returns bytes, which a model cannot read; decode them to text")
    documented = split_docstring(function).arguments
    parameters = []
    for name, found in inspect.signature(function).parameters.items():
        if name == "self":
            continue
        if found.kind not in (found.POSITIONAL_OR_KEYWORD, found.KEYWORD_ONLY):
            raise InputError(f"tool {tool}: a model passes arguments by name, so `{found}` cannot be one")
        hint = hints.get(name, str)
        parameters.append(Parameter(name, hint, found.default, _annotated_text(hint) or documented.get(name)))
    if any(_uses_pydantic(parameter.hint) or _uses_pydantic(parameter.default) for parameter in parameters):
        return PydanticArguments(parameters, tool)
    return MsgspecArguments(parameters, tool)


def _check_depth(given: dict[str, Any]) -> None:
    """Deeper JSON breaks serialisers and validators, so a model could turn a low reward into an outage."""
    if bounds.is_too_deep(given):
        raise BadArguments(f"they are nested over {bounds.DEPTH} levels deep")


def _annotated_text(hint: Any) -> str | None:
    """The text of `Annotated[int, "text"]`, which may be optional too."""
    for candidate in (hint, *get_args(hint)):
        for note in getattr(candidate, "__metadata__", ()):
            if isinstance(note, str):
                return note
    return None


def _uses_pydantic(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    if any(base.__module__.partition(".")[0] in ("pydantic", "pydantic_core") for base in kind.__mro__):
        return True
    return any(map(_uses_pydantic, get_args(value)))
