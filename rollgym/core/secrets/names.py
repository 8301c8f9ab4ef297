"""Whether a value is a secret, going by its name and by how it looks."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Matched against a name's words run together, so that it covers PGPASSWORD and X-Api-Key.
_CREDENTIAL = (
    r"(passw(or)?d|passphrase|passcode|secret|credential|creds|authorization|cookie|bearer"
    r"|(api|access|account|admin|auth|hf|private|refresh|secret|session|signing)(key|token))s?"
)
_IS_CREDENTIAL = re.compile(rf"{_CREDENTIAL}$|^(key|token)$")
_NAMES_CREDENTIAL = re.compile(_CREDENTIAL)
_PASSWORDS = {"pass", "pwd", "pw", "pin"}
_KEYS = {"key", "keys", "token", "tokens", "auth", "pat", "jwt", "sig", "login"}
_HINTS = _PASSWORDS | _KEYS | {"session", "signature", "salt", "hmac", "license", "licence", "webhook"}
#: These say how a secret is held, and not what it is.
_CONTAINERS = {"list", "pool", "set", "map", "value", "values", "backup"}
_GLUED = re.compile(r"(.{2,}?)(pass|pwd|token|key)(?<!bypass)(?<!compass)")
#: As the name of a column is written, and no key is.
_SNAKE_CASE = re.compile(r"[a-z]{1,12}(_[a-z]{1,12})+(_\d{1,4})?")
_SOUNDS_SECRET = re.compile("secret|key|token|pass|dummy|fake|sk_")
#: Before `key`, `token` or `pass`, these make it a column, a piece of text or a round.
_ORDINARY = re.compile(
    "answer|question|prompt|input|output|label|target|text|content|response|solution|truth|gold|reward|score"
    "|metric|data|metadata|source|id|task|item|column|field|row|sort|group|index|cache|primary|foreign|join"
    "|partition|public|eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|step|think|marker|image|added"
    "|title|messages?|context|doc|document|passage|category|difficulty|split|name|history|chat|role"
    "|max|min|num|new|per|first|second|last|single|must|no|use|one|two"
)
#: A name that ends in one of these says where a secret is, whose it is, or what it is for.
_ABOUT = re.compile(
    "file|path|dir|env|var|name|user|username|email|host|url|uri|region|type|scheme|header|prompt|model|version"
)
_SHORT_WORD = re.compile(r"[^\W\d]{1,8}")
_MARKER = re.compile(r"<.*>|\[[\w/]*\]|\W*")
_PATH = re.compile(r"[~.]*/(?:[\w. -]*|.*/.*)|[A-Z]:\\.*")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


def is_secret(name: str, value: str) -> bool:
    """Whether a named value is a secret.

    `openai_key="x7-41"` is one. `answer_key="gold_1"`, `my_key="title"` and `key_file="a.pem"` are not.
    """
    words = _words(name)
    if not (words and value) or is_about_secret(name):
        return False
    if is_credential_name(name):
        return True
    if is_path(value):
        return False
    if len(words) > 1 and words[-1] in _CONTAINERS:
        words.pop()
    if (glued := _GLUED.fullmatch(words[-1])) and _has_letters_and_digits(value):
        words[-1:] = glued.groups()
    if len(words) > 1 and _ORDINARY.fullmatch(words[-2]):
        # The name says that it is none, so the value must say that it is.
        is_password = words[-1] in _PASSWORDS and _has_letters_and_digits(value)
        return is_password or (words[-1] in _KEYS and is_opaque(value))
    if words[-1] in _PASSWORDS:
        return True
    if words[-1] in _KEYS:
        is_a_name = _SNAKE_CASE.fullmatch(value) and not _SOUNDS_SECRET.search(value)
        return not (is_a_name or " " in value or _SHORT_WORD.fullmatch(value) or _MARKER.fullmatch(value))
    if _NAMES_CREDENTIAL.search("".join(words)):
        return is_distinctive(value) and " " not in value
    return is_opaque(value) and not _HINTS.isdisjoint(words)


@lru_cache(4096)
def may_name_secret(name: str) -> bool:
    """Whether any value of this name would be a secret."""
    return is_secret(name, "0123456789abcdef")


def is_credential_name(name: str) -> bool:
    """Whether anything of this name is a secret, as with `password`, `api_keys` or a bare `token`."""
    return bool(_IS_CREDENTIAL.search("".join(_words(name))))


def is_about_secret(name: str) -> bool:
    return any(map(_ABOUT.fullmatch, _words(name)[-1:]))


def is_distinctive(value: str) -> bool:
    """Whether text that holds this value must be quoting it. A word or a number can be there by chance."""
    if is_path(value) or len(set(value)) < 4:
        return False
    if value.isalpha() or not re.search("[A-Za-z]", value):
        return len(value) >= 12
    return len(value) >= (6 if re.search(r"\d", value) else 8)


def _has_letters_and_digits(value: str) -> bool:
    return len(value) >= 6 and bool(re.search(r"\d", value) and re.search("[A-Za-z]", value))


def is_opaque(value: str) -> bool:
    """Whether it has a long stretch of letters and digits, as a key or a hash has."""
    return any(not (run.isalpha() or run.isdigit()) for run in re.findall(r"[A-Za-z0-9]{16,}", value))


def is_random(value: str) -> bool:
    """Whether it is a key under any name. A hash has one case, and Qwen2ForCausalLM has long pieces."""
    if not re.fullmatch(r"[\w+/=-]+", value):
        return False
    runs = re.findall(r"[A-Za-z0-9]{20,}", value)
    mixed = (run for run in runs if run not in (run.lower(), run.upper()))
    return any(len(run) < 3 * len(_PIECE.findall(run)) for run in mixed)


def is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) and not is_random(value)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
