r"""Learns how a model writes calls: fits each family of syntax to what its template writes, and checks it.

The template is given calls whose name, keys and values are stand-ins, and so can be found again. Whatever
stands between them is a delimiter. Qwen3.5 writes `add(a=1)` in the family `Pairs`:

    first       <tool_call>\n<function=
    the name    add
    first_key   >\n<parameter=a>
    the value   \n1\n
    value_end   </parameter>
    last        \n</function>\n</tool_call>
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from rollgym.core.records import Call
from rollgym.errors import InputError
from rollgym.formats.calls import NAMED, CallSyntax, ParseCalls, UsersSyntax, given_syntax, name_of, read_json
from rollgym.formats.families import Body, Delimited, JsonObject, NameAndJson, Pairs
from rollgym.formats.pieces import (
    CALL_ID,
    KEY,
    MARKER,
    NAME,
    NUMBER,
    OTHER_KEY,
    OTHER_NAME,
    OTHER_NUMBER,
    OTHER_VALUE,
    VALUE,
    WORD,
    Pieces,
    call_id,
    drop,
    pattern,
    pieces,
    shared_end,
    spaced,
)
from rollgym.formats.samples import Samples
from rollgym.formats.template import ASKING, ChatTemplate
from rollgym.formats.values import Malformed

_FIRST, _SECOND = Call(NAME, {KEY: VALUE}), Call(OTHER_NAME, {OTHER_KEY: OTHER_VALUE})


class Fit(NamedTuple):
    body: Body
    #: Where the body with this name, key and value starts and ends in a text.
    locate: Callable[[str, Call], tuple[int, int]]


def fitted_syntaxes(samples: Samples) -> Iterator[Delimited]:
    for family in (_json_object, _name_and_json, _pairs):
        try:
            fitted = [_delimited(samples, fit) for fit in family(samples)]
        except ValueError:  # a stand-in is not where this family would have it
            continue
        yield from fitted


def _json_object(samples: Samples) -> Iterator[Fit]:
    def find(text: str, call: Call) -> tuple[int, int, dict[str, object]]:
        for start, end, value in _objects(text):
            if call.name in value.values():
                return start, end, value
        raise ValueError

    _, _, found = find(samples.calls(_FIRST), _FIRST)
    keys = {value if isinstance(value, str) else json.dumps(value): key for key, value in found.items()}
    if arguments_key := keys.get(json.dumps(_FIRST.arguments)):
        body = JsonObject(keys[NAME], arguments_key, keys.get(call_id(0)))
        yield Fit(body, lambda text, call: find(text, call)[:2])


def _name_and_json(samples: Samples) -> Iterator[Fit]:
    def find(text: str, call: Call) -> tuple[int, int, str]:
        for start, end, value in _objects(text):
            if value == call.arguments:
                name = text.rindex(call.name, 0, start)
                return name, end, text[name + len(call.name) : start]
        raise ValueError

    after_name = pieces(find(samples.calls(_FIRST), _FIRST)[2])
    delimiter = pattern(after_name)
    if after_name and any(header.endswith(after_name[-1]) for header in samples.markers.headers):
        # The fields of a channel's header come in any order, and the model may add some.
        delimiter = rf"[^{{}}\n]{{0,100}}?{pattern(after_name[-1:])}"
    yield Fit(NameAndJson(spaced(delimiter)), lambda text, call: find(text, call)[:2])


class _Gaps(NamedTuple):
    """What a template writes around the keys and values of a call with two arguments."""

    before_key: str
    after_key: str
    between: str
    after_values: str

    @classmethod
    def of(cls, samples: Samples, first: object, second: object) -> "_Gaps":
        text = samples.calls(Call(NAME, {KEY: first, OTHER_KEY: second}))
        key, value, other_value = text.index(KEY), text.index(str(first)), text.index(str(second))
        return cls(
            text[text.rindex(NAME, 0, key) + len(NAME) : key],
            text[key + len(KEY) : value],
            text[value + len(str(first)) : text.index(OTHER_KEY)],
            text[other_value + len(str(second)) :].replace(OTHER_KEY, KEY),
        )


def _pairs(samples: Samples) -> Iterator[Fit]:
    strings, numbers = _Gaps.of(samples, VALUE, OTHER_VALUE), _Gaps.of(samples, NUMBER, OTHER_NUMBER)
    before_key, after_key, between, after_values = map(pieces, numbers)
    one = samples.calls(_FIRST)
    name_end = one.rindex(NAME, 0, one.index(KEY)) + len(NAME)
    # What a call with no arguments does not have at its end is what closes a value.
    empty = pieces(samples.calls(Call(NAME))[name_end:])
    tail = shared_end(empty, after_values)
    no_keys, value_end = empty[: len(empty) - tail], after_values[: len(after_values) - tail]
    string_end_length = len(pieces(strings.after_values)) - tail

    def locate(text: str, call: Call) -> tuple[int, int]:
        [(key, value)] = call.arguments.items()
        rest = drop(text[text.index(value) + len(value) :], string_end_length)
        return text.rindex(call.name, 0, text.index(key)), len(text) - len(rest)

    def keyed(before: str, after: str) -> re.Pattern[str]:
        return spaced(before, f"({WORD})", after)

    between = between[len(value_end) :]
    if string_end_length > len(value_end):
        first_key = keyed(pattern(before_key), pattern(after_key))
        next_key = keyed(pattern(between), pattern(after_key))
        quote = strings.after_key.removeprefix(numbers.after_key)
        for raw_quote in ("", quote):
            body = Pairs(first_key, next_key, spaced(pattern(no_keys)), pattern(value_end), True, raw_quote)
            yield Fit(body, locate)
    elif value_end:
        string_after_key = pieces(strings.after_key)
        after = pattern(after_key, string_after_key)
        body = Pairs(
            keyed(pattern(before_key, pieces(strings.before_key)), after),
            keyed(pattern(between, pieces(strings.between)[len(value_end) :]), after),
            spaced(pattern(no_keys)),
            pattern(value_end, pieces(strings.after_values)[: len(value_end)]),
            quoted=False,
            cdata="<![CDATA[" in samples.template.source,
            text_mark=spaced(pattern(string_after_key)) if string_after_key != after_key else None,
            padding=(
                strings.after_key.removeprefix(strings.after_key.rstrip()),
                strings.between.removesuffix(strings.between.lstrip()),
            ),
        )
        yield Fit(body, locate)


def _delimited(samples: Samples, fit: Fit) -> Delimited:
    one = samples.calls(_FIRST)
    start, end = fit.locate(one, _FIRST)
    markers = samples.markers
    plain_markup = pieces(" ".join((markers.opening, markers.closing, markers.trailer, *markers.headers)))
    first, last = _own_part(pieces(one[:start]), plain_markup), pieces(one[end:])
    unmarked = not any(map(str.isalpha, "".join(first)))
    has_own_marker = first and MARKER.fullmatch(first[0]) and first[0] not in plain_markup
    opening = pattern(first[:1] if has_own_marker else first)
    between = None
    if samples.parallel:
        two = samples.calls(_FIRST, _SECOND)
        between = spaced(pattern(pieces(two[fit.locate(two, _FIRST)[1] : fit.locate(two, _SECOND)[0]])))
    closings = [piece for piece in last if MARKER.fullmatch(piece) and piece not in plain_markup]
    return Delimited(
        opening=opening or r"(?m:^)(?=\S)",
        first=spaced(pattern(first)),
        between=between,
        last=spaced(pattern(last)),
        body=fit.body,
        example=one.strip().replace(NAME, "NAME").replace(KEY, "KEY").replace(VALUE, "VALUE"),
        unmarked=unmarked,
        closing=closings[-1] if closings else None,
        call_id=_id_pattern(samples, one) if not isinstance(fit.body, JsonObject) else None,
    )


def _own_part(before_call: Pieces, plain_markup: Pieces) -> Pieces:
    """From the first marker that a turn without calls does not have, if there is one."""
    for at, piece in enumerate(before_call):
        if MARKER.fullmatch(piece) and piece not in plain_markup:
            return before_call[at:]
    return before_call


def _id_pattern(samples: Samples, one: str) -> re.Pattern[str] | None:
    if f"functions.{NAME}:0" in one:
        return re.compile(rf"(functions\.{WORD}:\d{{1,9}})")
    before, found, _ = one.partition(call_id(0))
    if not found:
        return None
    delimiter = pieces(before)[-1:] if MARKER.fullmatch("".join(pieces(before)[-1:])) else pieces(before)[-3:]
    return re.compile(rf"{pattern(delimiter)}\s*+({CALL_ID})")


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, object]]]:
    """Each JSON object in a short text, nested ones too."""
    for brace in re.finditer(r"\{", text):
        try:
            value, end = read_json(text, brace.start())
        except Malformed:
            continue
        yield brace.start(), end, value


def require_tools(template: ChatTemplate, fallbacks: Sequence[str]) -> None:
    """Refuse a template that does not describe its tools. `fallbacks` are settings that need no template."""
    if template.render([ASKING]) == _without_tools(template):
        raise InputError(
            f"the chat template of {template.tokenizer.name} ignores tools=, so the model would never learn "
            f"of them; use {', or '.join([*fallbacks, 'a model or --tokenizer whose template has tools'])}"
        )


def choose_syntax(
    calls: str | ParseCalls, template: ChatTemplate, samples: Samples | None, fallbacks: Sequence[str]
) -> CallSyntax:
    """Find the syntax for the setting `calls`, or refuse it and say what would work.

    `samples` is None if the template writes no calls. `fallbacks` are settings that need no template.
    """
    model = template.tokenizer.name
    prompt = template.render([ASKING])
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
    working = ", ".join([*_working(samples, prompt), *fallbacks])
    advice = (
        f"These would work: {working}, or a format of your own" if working else "Write a format of your own"
    )
    raise InputError(
        f"calls={name_of(calls)} cannot be used with the chat template of {model}: {objection}. {advice}."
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
