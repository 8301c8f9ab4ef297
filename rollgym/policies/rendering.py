"""Renders an ordinary conversation with a chat template, as transformers would, without importing it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

#: transformers rewrites other keys, such as a message's reasoning, in ways that depend on its version.
_MESSAGE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name"}
#: Any other argument may be one of `apply_chat_template`'s own.
_ARGUMENTS = {"tools", "add_generation_prompt", "enable_thinking", "thinking", "reasoning_effort"}


def render_chat(
    template: str,
    tokens: Mapping[str, str],
    messages: Sequence[dict[str, Any]],
    arguments: Mapping[str, Any],
    any_keys: bool = False,
) -> str | None:
    """None for whatever is left to transformers: unusual messages, arguments or template tags, and errors."""
    arguments = dict(arguments)
    if arguments.pop("continue_final_message", False) or not arguments.keys() <= _ARGUMENTS:
        return None
    if not messages or not (any_keys or all(map(_is_ordinary, messages))) or not _is_json(arguments):
        return None
    if (compiled := _compile(template)) is None:
        return None
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        return compiled.render({**tokens, **defaults, **arguments, "messages": messages})
    except (TemplateError, TypeError, ValueError):
        return None


def _is_ordinary(message: dict[str, Any]) -> bool:
    return message.keys() <= _MESSAGE_KEYS and None not in message.values() and _is_json(message)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_json, value)) and all(map(_is_json, value.values()))
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


@lru_cache(16)
def _compile(template: str) -> Template | None:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(template)
    except TemplateError:
        return None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
