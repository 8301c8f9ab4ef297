"""Keeps secrets out of what is stored, printed or shown to a model.

A secret is *known* once it has been seen in a setting or in an environment variable. It stays known for as
long as the process lives, since any later error or tool may quote it.
"""

import json
import logging
import os
import re
import threading
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from rollgym.core.secrets.finding import HIDDEN, SecretFinder
from rollgym.core.secrets.names import is_distinctive
from rollgym.core.seeds import short_digest

# A shorter secret is hidden only as a whole word. Of a longer one, a start of this length is hidden too.
_LONG = 16


class _Known:
    def __init__(self) -> None:
        #: The longest first, since one may hold another.
        self.values: tuple[str, ...] = ()
        self.variables: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, secrets: Iterable[str]) -> None:
        distinctive = (secret for secret in map(str.strip, secrets) if is_distinctive(secret))
        new = {form for secret in distinctive if HIDDEN not in secret for form in _quoted_forms(secret)}
        if new := new.difference(self.values):
            with self._lock:
                self.values = tuple(sorted(new.union(self.values), key=lambda value: (-len(value), value)))

    def read_variables(self) -> None:
        if (variables := dict(os.environ)) != self.variables:
            finder = SecretFinder()
            finder.in_setting(dict(variables.items() - self.variables.items()))
            self.add(finder.found)
            self.variables = variables


_known = _Known()


def remember(settings: Any) -> None:
    """Make the secrets in some settings known: a mapping, a dataclass, a command line or a URL.

    For a key by itself, call `remember({"api_key": key})`.
    """
    finder = SecretFinder()
    finder.in_setting(settings)
    _known.add(finder.found)
    _known.read_variables()


def without_secrets(settings: Any) -> Any:
    """A copy of some settings in JSON's types, fit to be stored. Their secrets become known."""
    remember(settings)
    return _without_known(SecretFinder().in_setting(settings))


class HiddenDigests(NamedTuple):
    """Enough of a setting's hidden parts to see that they changed, and too little to tell what they are."""

    #: Of those that are no keys, such as a URL's `index=wiki`.
    ordinary: str
    #: Of the keys and passwords. It is one byte, so that it leaves even a weak password to be guessed.
    keys: str


def hidden_digests(setting: Any, name: str = "") -> HiddenDigests:
    finder = SecretFinder()
    finder.in_setting(setting, name)
    ordinary, keys = ascii(sorted(finder.ordinary)), ascii(sorted(finder.found))
    return HiddenDigests(short_digest(ordinary.encode(), 4), short_digest(keys.encode(), 2))


def hide(text: str) -> str:
    """An error, a note or a log line without the known secrets, and without all that looks like one."""
    _known.read_variables()
    text = hide_known(text)
    for value in _known.values:
        # A message may quote only so many characters.
        while len(value) > _LONG and (start := text.find(value[:_LONG])) >= 0:
            quoted = os.path.commonprefix([value, text[start : start + len(value)]])  # noqa: RUF071
            text = text[:start] + HIDDEN + text[start + len(quoted) :]
    return SecretFinder().in_text(text)


def hide_known(text: str) -> str:
    """Text without the known secrets. It is quick, and returns the same object if there are none.

    This is for what a model reads: a token that only looks like a secret may be what its task is about.
    """
    if len(os.environ) != len(_known.variables):  # reading them all would cost more than the rest
        _known.read_variables()
    for value in _known.values:
        if value in text:
            whole_word = rf"(?:(?<![^\W_])|(?<=\\[nrt])){re.escape(value)}(?![^\W_])"
            text = text.replace(value, HIDDEN) if len(value) >= _LONG else re.sub(whole_word, HIDDEN, text)
    return text


def hide_in_logs() -> None:
    """Hide secrets in rollgym's own log records, whichever handler gets them.

    A filter would not do, since that of a logger is not applied to its children's records.
    """
    make_record = logging.getLogRecordFactory()

    def make_hidden_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if str(record.name).partition(".")[0] == "rollgym":
            record.msg, record.args = hide(record.getMessage()), ()
            if record.exc_info:
                record.exc_text = hide("".join(traceback.format_exception(*record.exc_info))).rstrip("\n")
        return record

    logging.setLogRecordFactory(make_hidden_record)


def _quoted_forms(secret: str) -> set[str]:
    """As it stands in plain text, in JSON, in a repr and in a URL."""
    raw = secret.encode(errors="replace")
    in_json = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return {secret, *in_json, repr(secret)[1:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}


def _without_known(value: Any) -> Any:
    match value:
        case str():
            return hide_known(value)
        case dict():
            return {_without_known(key): _without_known(item) for key, item in value.items()}
        case list():
            return list(map(_without_known, value))
    return value
