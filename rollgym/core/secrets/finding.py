"""Finds the secrets in settings and in text, with no need to know them beforehand."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import msgspec

from rollgym.core.secrets.names import (
    is_about_secret,
    is_credential_name,
    is_distinctive,
    is_opaque,
    is_random,
    is_secret,
    may_name_secret,
)
from rollgym.core.task import field_names

#: What stands in the place of a secret.
HIDDEN = "[hidden]"

_KEY_FORMATS = re.compile(
    r"""-----BEGIN[A-Z ]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[A-Z ]*-----|\Z)
    | (?<![A-Za-z0-9-])(?:
        (?:sk|gsk|xai|tvly|pplx|nvapi|glpat|xox[a-z])[-_](?=[\w-]{0,40}[A-Z0-9])[\w-]{16,}
        | (?:gh[pousr]|hf|npm|r8)_[A-Za-z0-9]{20,}
        | github_pat_\w{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}\b
        | AIza[\w-]{30,}
        | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*  # a JSON web token
        | rg-[0-9a-f]{16,}  # the key of an agent's endpoint
    )""",
    re.VERBOSE,
)
# The second form is for a password with a slash in it, which a port followed by a path is not.
_URL_LOGIN = re.compile(r"""(?<=://)(?:[^/\s"]+|[\w.-]+:(?!\d*/)[^\s"@:]+)(?=@)""")
_BOT_KEY = re.compile(r"bot\d+:[\w-]{20,}")
_URL_PATH = re.compile(r"(?<=://)[^\s?]+")
_URL_QUERY = re.compile(r"(://[^?\s]{0,999}+\?)(\S+)")
#: In each, `value` is a secret.
_PLACES = [
    re.compile(r"""(?i)\b(?:cookie|authorization): *(?P<value>[^\n"']+)"""),
    re.compile(r"\b(?:Bearer|Basic) +(?P<value>(?=[\w.~+/-]*[\d=_])[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w:/.-])[\w-]+:(?P<value>[^\s@/]{1,999})@(?=tcp\(|[\w.-]+[:/])"),  # me:pw@host/db
    re.compile(r"(?<!\S)(?:-u|--user)[ =][\w.@-]+:(?P<value>[^\s/]+)"),
]
# The start of `name=value`, `name: value` or `--name value`, any of which may be quoted.
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>(?P<flag>-)?[\w.-]{1,64}+)["']?(?P<sign> ?= ?|: ?|(?(flag),? (?!["']?-)|(?!)))"""
)
_VALUE = re.compile(r""""([^"\n]{1,4000})"|'([^'\n]{1,4000})'|(?P<bare>[^\s"'&;=][^\s"'&;]{0,4000})""")
# As in `key=len)`, `token=os.environ[`, `password={password}` and `api_key=$KEY`.
_CODE = re.compile(r"[A-Za-z_.]+(?:[(\[].*|[),]+:?)|\{[a-z_.]*\}.*|\$\{?[A-Z_]+\}?|<.*|\.\.\.\W*|None|null")
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%+=.~-]{12,}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EVERYDAY_NAMES = ("key", "keys", "token", "tokens", "pass")
#: A model's name can look as random as a key.
_MODEL_NAMES = ("model", "tokenizer")
_PLAIN_HEADER = re.compile(r"(?i)accept.*|content-.*|user-agent")


class SecretFinder:
    """Finds the secrets in settings and in text.

    Its methods return a copy with `HIDDEN` for each secret, and add the secrets to `found`.
    """

    def __init__(self) -> None:
        self.found: set[str] = set()
        #: What was hidden only for where it stands, such as `index=wiki` in a query, and is likely no key.
        self.ordinary: list[str] = []
        self._objects: set[int] = set()

    def in_setting(self, value: Any, name: str = "") -> Any:
        """Look through a setting at any depth. A dataclass or a struct comes back as a dict."""
        if dataclasses.is_dataclass(type(value)) or isinstance(value, msgspec.Struct):
            if id(value) in self._objects:  # it may refer to itself
                return None
            self._objects.add(id(value))
            value = {field: getattr(value, field, None) for field in field_names(value)}
        if isinstance(value, str):
            is_one = is_secret(name, value) or (is_random(value) and not name.endswith(_MODEL_NAMES))
            return self._take(value) if is_one else self.in_text(self._in_urls(value))
        if isinstance(value, int) and value >= 1000 and is_secret(name, str(value)):
            return value if name.lower().endswith("tokens") else self._take(str(value))
        if isinstance(value, Mapping):
            return self._in_mapping(value, name)
        if isinstance(value, list | tuple | set | frozenset):
            return self._in_list(list(value), name)
        return value

    def in_text(self, text: str) -> str:
        """Look for well-known formats of keys, logins in URLs, headers, flags and `name=value`."""
        text = _KEY_FORMATS.sub(lambda match: self._take(match[0]), text)
        text = _URL_LOGIN.sub(self._take_login, text)
        for place in _PLACES:
            text = self._take_spans(text, (match.span("value") for match in place.finditer(text)))
        return self._take_spans(text, _named_secrets(text))

    def _in_mapping(self, mapping: Mapping[Any, Any], name: str) -> Any:
        copy = {key: self._in_entry(str(key), item, name) for key, item in mapping.items()}
        if isinstance(mapping.get("name"), str) and "value" in mapping:
            copy["value"] = self._in_entry(mapping["name"], mapping["value"], name)
        return copy

    def _in_entry(self, key: str, value: Any, parent: str) -> Any:
        if isinstance(value, str) and value:
            # As in keys={"search": ...}
            is_keyed = is_secret(parent, value) and _KEY_LIKE.fullmatch(value)
            if (is_credential_name(parent) or is_keyed) and not is_about_secret(key):
                return self._take(value)
            if parent.lower().endswith("headers") and not _PLAIN_HEADER.fullmatch(key):
                return self._take_unsure(key, value)
        return self.in_setting(value, key)

    def _in_list(self, items: Sequence[Any], name: str) -> Any:
        copy: list[Any] = []
        for before, item in zip([None, *items], items, strict=False):
            match before, item:
                case _, [str(key), str(value)] if not key.startswith("-"):  # such as a header
                    copy.append([self.in_setting(key, name), self._in_entry(key, value, name)])
                case "-u" | "--user", str() if ":" in item:
                    copy.append(self._take(item))
                case str(), str() if re.fullmatch(r"--?[\w-]+", before) and not item.startswith("-"):
                    copy.append(self.in_setting(item, before))
                case _:
                    copy.append(self.in_setting(item, name))
        # As one, so that a resume may have more keys or fewer.
        return HIDDEN if copy and all(item == HIDDEN for item in copy) else copy

    def _in_urls(self, text: str) -> str:
        """Any query may hold a key, and a webhook's path does."""

        def query(match: re.Match[str]) -> str:
            for parameter in match[2].split("&"):
                self._take_unsure(*parameter.partition("=")[::2])
            return match[1] + HIDDEN

        def path(match: re.Match[str]) -> str:
            host, *parts = match[0].split("/")
            keys = (
                self._take(part) if is_opaque(part) or _BOT_KEY.fullmatch(part) else part for part in parts
            )
            return "/".join([host, *keys])

        return _URL_PATH.sub(path, _URL_QUERY.sub(query, _URL_LOGIN.sub(self._take_login, text)))

    def _take(self, secret: str) -> str:
        """An error may quote only a part, such as a bearer's token, a cookie's value or a URL's password."""
        self.found |= {secret, unquote(secret)}
        if scheme := re.fullmatch(r"(?i)(?:bearer|basic|token) +(\S+)", secret):
            self.found.add(scheme[1])
        elif "://" in secret:
            self._in_urls(secret)
        else:
            self.found.update(re.findall(r"(?:^|; ?)[\w.-]+[=:]([^\s;]+)", secret))
        return HIDDEN

    def _take_unsure(self, name: str, value: str) -> str:
        """Hide it here, but leave it in other text unless there is a sign that it is a secret."""
        if not (is_secret(name, value) or is_opaque(value) or _UUID.fullmatch(value)):
            self.ordinary.append(f"{name}={value}")
        is_key_like = _KEY_LIKE.fullmatch(value) and not is_about_secret(name)
        return self._take(value) if is_key_like or is_secret(name, value) else HIDDEN

    def _take_login(self, match: re.Match[str]) -> str:
        user, _, password = match[0].partition(":")
        if _KEY_LIKE.fullmatch(user):
            self._take(user)
        return self._take(password or user)

    def _take_spans(self, text: str, spans: Iterable[tuple[int, int]]) -> str:
        pieces, done = [], 0
        for start, end in spans:
            pieces += [text[done:start], self._take(text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while named := _NAME.search(text, position):
        position = named.end()
        if span := _named_secret(named):
            yield span
            position = span[1]


def _named_secret(named: re.Match[str]) -> tuple[int, int] | None:
    """Where the value after this name is, if it is a secret. Prose and code look much the same."""
    name, text = named["name"], named.string
    if not (may_name_secret(name) and (found := _VALUE.match(text, named.end()))):
        return None
    start, end = found.span(found.lastindex or 0)
    value = text[start:end]
    if value.startswith(HIDDEN) or (found["bare"] and _CODE.fullmatch(value)) or not is_secret(name, value):
        return None
    may_be_prose = named["sign"].startswith(":") and not name.lower().startswith("x-")
    may_be_data = name.lower() in _EVERYDAY_NAMES and not text.endswith(("?", "&"), 0, named.start())
    if (may_be_prose or may_be_data) and not (is_distinctive(value) and re.search(r"\d", value)):
        return None
    return start, end
