"""Refuses a template argument that the chat template never reads, and that would therefore do nothing."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from jinja2 import Environment, TemplateError, meta

from rollgym.errors import InputError
from rollgym.formats.template import SET_BY_THE_ENGINE
from rollgym.policies.tokenizer import Tokenizer

#: transformers' own tag, which Jinja cannot parse.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_NO_ARGUMENTS = {"messages", "raise_exception", "strftime_now", *SET_BY_THE_ENGINE}


def refuse_unread(tokenizer: Tokenizer, arguments: Mapping[str, Any], names: Iterable[str]) -> None:
    """`names` are those of the `arguments` to check."""
    if wanted := sorted(set(names) - {"chat_template"}):
        read = _variables(tokenizer, arguments)
        if read is not None and (unread := [name for name in wanted if name not in read]):
            offered = sorted(name for name in read if not name.endswith("_token"))
            raise InputError(
                f"the chat template of {tokenizer.name} never reads the template argument "
                f"{', '.join(unread)}; correct it or leave it out. It reads {', '.join(offered) or 'none'}."
            )


def refuse_misspelt(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> None:
    """For a trainer's arguments, which may be meant for transformers or for another model of a recipe."""
    if arguments:
        read = _variables(tokenizer, arguments) or ()
        refuse_unread(
            tokenizer, arguments, (name for name in arguments if get_close_matches(name, read, 1, 0.85))
        )


def _variables(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> set[str] | None:
    """None if a template cannot be parsed, which its first render reports."""
    own, given = tokenizer.chat_template, arguments.get("chat_template")
    templates = own if isinstance(own, dict) else {"default": own or ""}
    sources = [templates.get(given, given)] if given else templates.values()
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        parsed = [environment.parse(_GENERATION_TAG.sub("", source)) for source in sources]
        return {name for one in parsed for name in meta.find_undeclared_variables(one)} - _NO_ARGUMENTS
    except TemplateError:
        return None
