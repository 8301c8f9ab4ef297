"""The families of call syntax. Each is a grammar whose delimiters are data, learned from a template.

    calls = first BODY (between BODY)* last

A body is a JSON object that holds the name, a name and a JSON object, or a name and pairs of keys and values.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.formats.argument_types import NO_TYPES, ArgumentTypes, Bare
from rollgym.formats.calls import Schemas, json_call, read_json
from rollgym.formats.pieces import CALL_ID, KEY, WORD
from rollgym.formats.values import Malformed, read_literal, read_word, skip_space

Pattern = re.Pattern[str]
#: Whether a call may end at this position.
EndsCall = Callable[[int], bool]

_NAME = re.compile(rf"\s*+({WORD})")


class Body(Protocol):
    def read(self, text: str, at: int, schemas: Schemas, ends_call: EndsCall) -> tuple[Call, int]:
        """The call that starts here, and where its last argument ends. Raises `Malformed`."""


@dataclass(frozen=True)
class JsonObject:
    """`{"name": "add", "arguments": {"a": 1}}`, under any keys."""

    name_key: str
    arguments_key: str
    id_key: str | None

    def read(self, text: str, at: int, schemas: Schemas, ends_call: EndsCall) -> tuple[Call, int]:
        value, end = read_json(text, skip_space(text, at))
        if not isinstance(value, dict) or not isinstance(name := value.get(self.name_key), str):
            raise Malformed(f'a call is a JSON object with "{self.name_key}" and "{self.arguments_key}"')
        written_id = str(value.get(self.id_key, ""))
        call_id = written_id if re.fullmatch(CALL_ID, written_id) else None
        return json_call(name, value.get(self.arguments_key, {}), call_id), end


@dataclass(frozen=True)
class NameAndJson:
    """`add[ARGS]{"a": 1}`, or a channel's header that names the tool and a message that is JSON."""

    after_name: Pattern

    def read(self, text: str, at: int, schemas: Schemas, ends_call: EndsCall) -> tuple[Call, int]:
        name = _expect(_NAME, text, at)
        arguments, end = read_json(text, skip_space(text, _expect(self.after_name, text, name.end()).end()))
        return json_call(name[1], arguments), end


@dataclass(frozen=True)
class Pairs:
    """A name, then keys and values: `<parameter=a>1</parameter>`, `add(a=1)` or `add{a:1}`."""

    #: Each matches up to the start of a value, and captures its key.
    first_key: Pattern
    next_key: Pattern
    no_keys: Pattern
    #: A regular expression for what ends a value. It holds `KEY` where the template repeats the key.
    value_end: str
    #: Whether strings stand in quotes. If not, only the schema or `text_mark` tells "7" from 7.
    quoted: bool
    #: The quote around strings, if the template escapes nothing in them.
    raw_quote: str = ""
    #: What follows the key of a string, if the template says which values are strings.
    text_mark: Pattern | None = None
    #: The white space that the template puts around an unquoted value.
    padding: tuple[str, str] = ("", "")
    #: Whether the template puts awkward strings into XML's CDATA sections.
    cdata: bool = False

    def read(self, text: str, at: int, schemas: Schemas, ends_call: EndsCall) -> tuple[Call, int]:
        name = _expect(_NAME, text, at)
        types = schemas.get(name[1], NO_TYPES)
        arguments: dict[str, Any] = {}
        key = self.first_key.match(text, name.end())
        if key is None:
            return Call(name[1]), _expect(self.no_keys, text, name.end()).end()
        while key:
            if key[1] in arguments:
                raise Malformed(f"the argument {key[1]} is given twice")
            read_value = self._quoted_value if self.quoted else self._bare_value
            arguments[key[1]], at = read_value(text, key, types, ends_call)
            key = self.next_key.match(text, at)
        return Call(name[1], types.typed(arguments)), at

    def _bare_value(
        self, text: str, key: re.Match[str], types: ArgumentTypes, ends: EndsCall
    ) -> tuple[Any, int]:
        # A value may hold its own closing tag, so it runs to one after which the call goes on.
        for closing in self._closing(key).finditer(text, key.end()):
            if self.next_key.match(text, closing.end()) or ends(closing.end()):
                break
        else:
            raise Malformed(f"the argument {key[1]} or its call is not closed")
        value = text[key.end() : closing.start()].removeprefix(self.padding[0]).removesuffix(self.padding[1])
        if self.cdata and value.startswith("<![CDATA[") and value.endswith("]]>"):
            return value.removeprefix("<![CDATA[").removesuffix("]]>"), closing.end()
        self._check_swallowed(value, key[1], types)
        wanted = types.of(key[1])
        if self.text_mark and self.text_mark.match(text, key.end(1)) and (not wanted or "string" in wanted):
            return value, closing.end()
        return Bare(value), closing.end()

    def _quoted_value(
        self, text: str, key: re.Match[str], types: ArgumentTypes, ends: EndsCall
    ) -> tuple[Any, int]:
        quote, start = self.raw_quote, skip_space(text, key.end())
        value: Any
        if "string" in types.of(key[1]) and (word := read_word(text, start)):
            value, at = Bare(word[0]), word[1]
        elif len(quote) != 1:
            value, at = read_literal(text, start, quote)
        elif not text.startswith(quote, start):
            value, at = read_literal(text, start)
        else:
            # An ordinary quote may stand in the string too, so only what follows can tell its end.
            at = start + 1
            while at := text.find(quote, at) + 1:
                following = self.next_key.match(text, at)
                if ends(at) or (following and following[1] in (types.by_name or following.groups())):
                    break
            else:
                raise Malformed(f"the argument {key[1]} or its call is not closed")
            value = text[start + 1 : at - 1]
        return value, _expect(self._closing(key), text, skip_space(text, at)).end()

    def _closing(self, key: re.Match[str]) -> Pattern:
        return re.compile(self.value_end.replace(KEY, re.escape(key[1])))

    def _check_swallowed(self, value: str, key: str, types: ArgumentTypes) -> None:
        """A value that holds the start of another argument has lost its closing tag."""
        # Without the leading white space, which a search would scan again from each of its characters.
        for other in re.finditer(self.next_key.pattern.removeprefix(r"\s*+"), value):
            if other[1] in types.by_name:
                raise Malformed(f"the argument {key} is not closed")


@dataclass(frozen=True)
class Delimited:
    """Calls between the delimiters that a template writes."""

    opening: str
    first: Pattern
    between: Pattern | None
    last: Pattern
    body: Body
    #: A call as the template writes it, to show a model that got it wrong.
    example: str
    #: Whether calls have no marker of their own. Only a tool's name then tells one from other text.
    unmarked: bool
    #: A marker that ends calls and nothing else.
    closing: str | None
    #: Captures a call's id, where the template writes one outside the body.
    call_id: Pattern | None

    def read(self, text: str, schemas: Schemas) -> Iterator[tuple[Call, int]]:
        opening, at = re.compile(self.opening), 0
        while found := opening.search(text, at):
            head, at = self.first.match(text, found.start()), max(found.end(), found.start() + 1)
            if self.unmarked and not (head and self._names_a_tool(text, head.end(), schemas)):
                continue
            if head is None:
                yield self._error("", "the call cannot be read"), len(text)
            while head:
                call, end, head = self._read_one(text, head, schemas)
                at = max(at, end)
                yield call, end if call.error is None else len(text)
        if not at and self.closing and self.closing in text:
            yield self._error("", f"{self.closing} closes no call"), len(text)

    def _read_one(
        self, text: str, head: re.Match[str], schemas: Schemas
    ) -> tuple[Call, int, re.Match[str] | None]:
        """A call, its end, and the delimiter before the next call if one follows."""

        def ends_call(at: int) -> bool:
            between = self.between and self.between.match(text, at)
            return bool(self.last.match(text, at) or (between and self._goes_on(text, between, schemas)))

        try:
            call, end = self.body.read(text, head.end(), schemas, ends_call)
        except Malformed as error:
            name = _NAME.match(text, head.end())
            return self._error(name[1] if name else "", str(error)), head.end(), None
        if self.call_id and (written := self.call_id.search(text, head.start(), end)):
            call = replace(call, id=written[1])
        between, last = self.between and self.between.match(text, end), self.last.match(text, end)
        if between and (not last or self._goes_on(text, between, schemas)):
            return call, end, between
        if last is None:
            return self._error(call.name, f"the call is not closed at {text[end : end + 20]!r}"), end, None
        return call, last.end(), None

    def _goes_on(self, text: str, between: re.Match[str], schemas: Schemas) -> bool:
        """Mere punctuation may be part of a value or of the last delimiter, unless a tool's name follows."""
        return any(map(str.isalpha, between[0])) or self._names_a_tool(text, between.end(), schemas)

    def _names_a_tool(self, text: str, at: int, schemas: Schemas) -> bool:
        if isinstance(self.body, JsonObject):
            return bool(
                re.compile(rf'\s*+\{{[^{{}}]{{0,200}}"{re.escape(self.body.name_key)}"').match(text, at)
            )
        name = _NAME.match(text, at)
        if name is None or name[1] not in schemas:
            return False
        if isinstance(self.body, Pairs):
            return bool(
                self.body.first_key.match(text, name.end()) or self.body.no_keys.match(text, name.end())
            )
        return "{" in text[name.end() : name.end() + 64]

    def _error(self, name: str, why: str) -> Call:
        return Call(name, error=f"{why}. A call is written like this: {self.example}")


def _expect(pattern: Pattern, text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise Malformed(f"the call cannot be read from {text[at : at + 20]!r} on")
