"""Finds the call syntax for the setting `calls`, or refuses it and says what would work."""

import re
from collections.abc import Iterator
from itertools import chain

from rollgym.core.records import Call
from rollgym.errors import InputError
from rollgym.formats.calls import NAMED, CallSyntax, ParseCalls, UsersSyntax, given_syntax, name_of
from rollgym.formats.learning import fitted_syntaxes
from rollgym.formats.samples import Samples
from rollgym.formats.template import ASKING, ChatTemplate


def choose_syntax(calls: str | ParseCalls, template: ChatTemplate, samples: Samples | None) -> CallSyntax:
    """`samples` is None if the template writes no calls."""
    model = template.tokenizer.name
    prompt = template.render([ASKING])
    if prompt == _without_tools(template):
        raise InputError(
            f"the chat template of {model} ignores tools=, so the model would never learn of them; "
            "use calls=tags, or a model or --tokenizer whose template has tools"
        )
    if given := given_syntax(calls):
        if (objection := _objection(given, samples, prompt)) is None:
            return given
    elif samples is None:
        objection = "it writes no tool calls"
    elif learned := _learn(samples):
        return learned
    else:
        example = samples.calls(Call("name", {"key": "value"}))
        objection = f"it writes calls like {example!r}, and no known family reads them all back"
    raise InputError(
        f"calls={name_of(calls)} cannot be used with the chat template of {model}: "
        f"{objection}. These would work: {', '.join(_working(samples, prompt))}, or a format of your own."
    )


def _without_tools(template: ChatTemplate) -> str | None:
    try:
        return ChatTemplate(template.tokenizer, (), template.arguments).render([ASKING])
    except InputError:  # a template for tool use alone
        return None


def _learn(samples: Samples) -> CallSyntax | None:
    candidates = chain(NAMED.values(), fitted_syntaxes(samples))
    return next((syntax for syntax in candidates if samples.misreading(syntax, exact=True) is None), None)


def _objection(syntax: CallSyntax, samples: Samples | None, prompt: str) -> str | None:
    if samples:
        return samples.misreading(syntax, exact=False)
    # Some templates only ask for calls, so there is nothing to parse back.
    if isinstance(syntax, UsersSyntax) or re.search(syntax.opening, prompt):
        return None
    return "it neither writes such calls nor asks for them"


def _working(samples: Samples | None, prompt: str) -> Iterator[str]:
    if samples and _learn(samples):
        yield "calls=auto"
    for name, syntax in NAMED.items():
        if _objection(syntax, samples, prompt) is None:
            yield f"calls={name}"
    yield "calls=tags"
