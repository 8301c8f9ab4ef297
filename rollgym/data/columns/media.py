"""Recognises a row whose problem needs an image, a sound or a video, none of which a task can hold."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollgym.core.task import Message, Prompt
from rollgym.data.columns.cells import holds_nothing, plain
from rollgym.data.columns.names import plain_name
from rollgym.data.columns.prompts import text_of
from rollgym.errors import InputError

_BEFORE = r"(?:(?:decoded|encoded|base64|question|problem|input|query|has|option|choice)_)?"
_AFTER = r"s?(?:_?(?:\d+|[a-h]|path|url|uri|link|file|file_?name|name|bytes|base64|b64|data|list)s?)?"
_COLUMN = re.compile(rf"{_BEFORE}(?:image|img|picture|pic|audio|video){_AFTER}|image_?id")
#: These may as well hold a description, so they count only if they name a file.
_VAGUE_COLUMN = re.compile(
    rf"{_BEFORE}(?:figure|fig|diagram|photo|chart|screenshot|media|attachment){_AFTER}"
)
_FILE = re.compile(
    r"\.(?:png|jpe?g|gif|bmp|webp|svg|tiff?|wav|mp3|flac|ogg|mp4|webm|mov)\b|^(?:data|https?):", re.I
)
#: Tasks for a terminal call their container an image, as in python:3.12 or ghcr.io/team/box.
_CONTAINER = re.compile(r"[\w./-]+(?::\d+/[\w./-]+)?[:@][\w.:-]+|(?:localhost|[\w.-]+\.io)/[\w./-]+")
_MARKER = re.compile(
    r"""<(?:image|img|audio|video)(?:[ _]?\d+|_placeholder|\s[^<>]{0,40}src=[^<>]{0,300})?\ ?/?>
    | <\|(?:image|audio|video|vision)\w{0,12}\|> | <start_of_image>
    | \[img[^][]{0,40}\][^][]{1,300}\[/img\] | \\includegraphics[\[{]
    | !\[[^][\n]{0,200}\]\([^()\s]{0,300}(?:[./]\w)[^()\n]{0,300}\)""",
    re.I | re.VERBOSE,
)
#: In a question about markup, a tag is only text.
_ABOUT_MARKUP = re.compile(
    r"\b(?:HTML5?|SVG|XML|CSS|Markdown)\b(?!\S*\))|>`|>['\"]? (?:tag|element|token)s?\b"
)
_CURE = "rollgym plays text only. Remove such rows from the file"


def is_media(name: str) -> bool:
    """Whether this is the plain name of a column of media, or a marker."""
    return bool(_COLUMN.fullmatch(name) or _MARKER.fullmatch(name))


def refuse_media_columns(row: Mapping[str, Any], left_alone: frozenset[str] = frozenset()) -> None:
    for key, value in row.items():
        if _holds_media(key, value) and plain_name(key) not in left_alone:
            raise InputError(
                f"the column {key!r} holds an image or other media ({value!r:.60}), and {_CURE}. If the "
                f"questions do not need it, rename it, as with --column notes={key}. If your environment "
                "reads it, list it in `own_columns`"
            )


def refuse_media_markers(prompt: Prompt) -> None:
    for message in prompt if isinstance(prompt, tuple) else ():
        _refuse_attachments(message)
    text = text_of(prompt)
    if (marker := _MARKER.search(text)) and not _ABOUT_MARKUP.search(text):
        raise InputError(
            f"the prompt has the marker {marker[0]!r:.60} for an image or other media, and {_CURE}, "
            "or the marker where the question does not need it"
        )


def _refuse_attachments(message: Message) -> None:
    for key, value in message.extra.items():
        if _holds_media(key, value):
            raise InputError(f"a message has an image or other media under {key!r}, and {_CURE}")


def _holds_media(key: str, value: Any) -> bool:
    pattern = _pattern_of(key)
    if pattern is None:
        return not isinstance(value, str) and not plain_name(key).startswith("notes") and _is_decoded(value)
    if holds_nothing(plain(value)) or str(value).strip().lower() in ("false", "no", "b''"):
        return False
    if plain_name(key).startswith("has_") and str(value) == "0":
        return False
    if _is_decoded(value) or isinstance(value, bytes) or _FILE.search(str(value)):
        return True
    return pattern is _COLUMN and not (isinstance(value, str) and _CONTAINER.fullmatch(value))


@lru_cache(1024)
def _pattern_of(key: str) -> re.Pattern[str] | None:
    name = plain_name(key)
    return next((pattern for pattern in (_COLUMN, _VAGUE_COLUMN) if pattern.fullmatch(name)), None)


def _is_decoded(value: Any) -> bool:
    """Whether it is media as `datasets` stores or loads it, under whatever name."""
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and any(value.values())
    return type(value).__module__.startswith("PIL.")
