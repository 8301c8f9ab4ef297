"""What an episode is about."""

import dataclasses
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from rollgym.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")

#: A task's source and its id.
TaskKey = tuple[str, str]
#: The column, and the key in `Task.extra`, that holds the path of a task in Harbor's format.
FOLDER = "task_folder"
_CHARACTERS = 1000


class Message(Struct, frozen=True, omit_defaults=True):
    """One chat message. `extra` holds further keys for the chat template, such as `tool_calls`."""

    role: str
    content: str
    extra: dict[str, Any] = {}


class Rendered(Struct, frozen=True):
    """A prompt that has been through the chat template already. It is tokenised verbatim."""

    text: str


Prompt = str | tuple[Message, ...] | Rendered


class Task(Struct, frozen=True, kw_only=True):
    """One problem. It is identified by `key`, since merged data sets reuse ids."""

    #: Its name within its source. A number is turned into text.
    id: str
    #: The data set that it comes from. Summaries are grouped by it, and a mix routes by it.
    source: str = ""
    #: Text, chat messages, or `Rendered` text.
    prompt: Prompt
    #: The gold answer, in whatever form the grade reads.
    answer: Any = None
    #: Whatever else the environment needs, such as a row's other columns.
    extra: dict[str, Any] = {}

    def __post_init__(self) -> None:
        force_setattr(self, "id", valid_text(str(self.id)))
        force_setattr(self, "source", "" if self.source is None else valid_text(str(self.source)))
        if isinstance(self.prompt, list | tuple):
            force_setattr(self, "prompt", to_messages(self.prompt))
        elif not isinstance(self.prompt, str | Rendered):
            raise InputError(f"a prompt is text or a list of chat messages, not {self.prompt!r:.80}")

    @property
    def key(self) -> tuple[str, str]:
        """The task's source and id, which together identify it."""
        return self.source, self.id

    @property
    def label(self) -> str:
        """The task's name in messages."""
        return f"{self.source}/{self.id}" if self.source else self.id


class GeneratedTask(Task, frozen=True, kw_only=True):
    """A task that an environment made from a seed, which is also the seed of its every episode."""

    seed: int


def seed_for(task: Task, otherwise: int) -> int:
    """The seed that `areset` gets for this task."""
    return task.seed if isinstance(task, GeneratedTask) else otherwise


def require_task(task: Task) -> Task:
    """A row in place of a task is an easy slip."""
    if not isinstance(task, Task):
        raise InputError(f"expected a Task, not {task!r:.60}; `make_env(...).read_tasks(rows)` makes them")
    return task


def valid_text(text: str) -> str:
    """The text without lone surrogates, which JSON files can hold and UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def to_messages(items: Iterable[Any]) -> tuple[Message, ...]:
    messages = tuple(item if isinstance(item, Message) else _to_message(item) for item in items)
    if not messages:
        raise InputError("the prompt is an empty list of messages")
    return messages


def _to_message(item: Any) -> Message:
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str) or "content" not in item:
        raise InputError(f"a chat message needs `role` and `content`; found {item!r:.80}")
    # Parquet fills the keys that a message lacks with nulls, which templates take for present.
    extra = {k: v for k, v in item.items() if k not in ("role", "content") and v is not None}
    return Message(item["role"], _to_text(item["content"]), extra)


def _to_text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case [*parts]:
            return "".join(map(_to_text, parts))
    raise InputError(
        f"a message's content must be text; found {content!r:.80}. rollgym plays no images or other media, "
        "so remove the rows that have them"
    )


def gold_text(answer: Any) -> str | None:
    """The answer in about 1,000 characters at most. A list of texts has one on each line.

    An answer may be any object, such as 100 MB of tests, so only as much of it is read as can be shown.
    """
    if answer is None:
        return None
    if isinstance(answer, str):
        text = answer
    elif isinstance(answer, list | tuple) and all(isinstance(item, str) for item in answer[:_CHARACTERS]):
        text = "\n".join(shortened(item, _CHARACTERS) for item in answer[:_CHARACTERS])
    else:
        text = _BRIEF.repr(answer)
    return valid_text(shortened(text, _CHARACTERS)) or None


def shortened(text: str, most: int) -> str:
    """The text, or if it has over `most` characters, its start and its end. A solution ends in its answer."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [...] {text[-most // 2 :]}"


class _Brief(reprlib.Repr):
    """`reprlib` bounds only the built-in containers, and would write out any other object in full."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = 12
        self.maxstring = self.maxlong = 200

    def repr1(self, x: Any, level: int) -> str:
        try:
            return super().repr1(x, level)
        except Exception:  # an answer that cannot be shown must not cost the episode
            return f"<{type(x).__name__}>"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, bytes | bytearray):
            return repr(x[: self.maxstring]) + ("..." if len(x) > self.maxstring else "")
        if isinstance(x, Mapping):
            return self.repr_dict(dict(x), level)
        if isinstance(x, list | tuple):
            return self.repr_list(list(x[: self.maxlist + 1]), level)
        if names := field_names(x):
            return type(x).__name__ + self.repr_dict({name: getattr(x, name) for name in names}, level)
        text = str(x)
        # An address in memory would make two plays of one episode differ.
        return f"<{type(x).__name__}>" if " at 0x" in text else shortened(text, _CHARACTERS)


def field_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, Struct):
        return value.__struct_fields__
    return tuple(field.name for field in dataclasses.fields(value)) if dataclasses.is_dataclass(value) else ()


_BRIEF = _Brief()
