r"""Learns from a template how a model marks its thoughts, and how it ends a turn.

The template renders a message with a stand-in thought and reply. Under gpt-oss, that has these parts:

    opening    <|channel|>analysis<|message|>
    (thought)
    closing    <|end|><|start|>assistant
    a header   <|channel|>final<|message|>
    (reply)
    the end    <|return|>
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.core.thoughts import CLOSE, OPEN, THINK_TAGS, ThoughtMarkers
from rollgym.formats.pieces import KEY, MARKER, NAME, TEXT, THOUGHT, VALUE, after_shared_start, pieces
from rollgym.formats.template import CallStyle, ChatTemplate, calling

#: Where templates look for a message's thought.
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
#: For templates that never write a thought back. Others are found by their names, as `<seed:think>` is.
_KNOWN_MARKERS = (
    (OPEN, CLOSE),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("◁think▷", "◁/think▷"),
)
_NAMED_CLOSING = re.compile(r"[<\[]/[\w:|]*(?:think|thought|reason)[\w:|]*[>\]]", re.IGNORECASE)
_REPLYING = Message("assistant", TEXT)
_CALL = Call(NAME, {KEY: VALUE})


class TurnEnd(NamedTuple):
    #: What the template writes after a last reply.
    closing: str
    #: The control tokens with which the model may end a reply.
    ids: frozenset[int]


def learn_turns(template: ChatTemplate) -> tuple[ThoughtMarkers, TurnEnd]:
    markers = _written_markers(template) or _listed_markers(template) or THINK_TAGS
    if not template.exists:
        return markers, TurnEnd("", frozenset())
    markers = replace(markers, headers=_headers(template, markers))
    closing = template.after_question(_REPLYING).partition(TEXT)[2]
    ids = _end_ids(template, markers, closing)
    ends = [control.start for control in template.tokenizer.find_controls(closing) if control.id in ids]
    return replace(markers, trailer=closing[: min(ends, default=None)].strip()), TurnEnd(closing, ids)


def written_turn(template: ChatTemplate, message: Message) -> str:
    """A first turn as the template writes it, from where the model would start."""
    return after_shared_start(template.after_question(message), template.after_question(prompt=True))


def _written_markers(template: ChatTemplate) -> ThoughtMarkers | None:
    """The markers around a thought that the template is given."""
    for variant, key in _ways_to_think(template):
        plain, prompt = variant.after_question(_REPLYING), variant.after_question(prompt=True)
        header = after_shared_start(plain, prompt).partition(TEXT)[0].strip()
        extra: dict[str, Any] = {key: THOUGHT}
        # Some templates keep a thought only beside a call.
        for message in (Message("assistant", TEXT, extra), calling([_CALL], **extra)):
            before, found, after = variant.after_question(message).partition(THOUGHT)
            closing = _closing(after, header)
            # The prompt or a plain turn may hold the opening marker too. If both do, it is the last one.
            unshared = max(
                (after_shared_start(before, other) for other in (plain or prompt, prompt)), key=len
            )
            opening = unshared.strip() or _from_last_marker(before, closing)
            if found and opening and closing:
                return ThoughtMarkers(opening, closing, own=True)
    return None


def _ways_to_think(template: ChatTemplate) -> Iterator[tuple[ChatTemplate, str]]:
    switched_on = {**template.arguments, "enable_thinking": True, "thinking": True}
    for arguments in (template.arguments, switched_on):
        for key in THOUGHT_KEYS:
            if key in template.source:
                yield ChatTemplate(template.tokenizer, template.tools, arguments, CallStyle()), key


def _from_last_marker(text: str, closing: str) -> str:
    """A marker that the closing has too is only a separator, as in `<|open|>think<|sep|>`."""
    markers = list(MARKER.finditer(text))
    if markers and markers[-1][0] in closing:
        markers.pop()
    return text[markers[-1].start() :].strip() if markers else ""


def _closing(after_thought: str, header: str) -> str:
    """What stands between a thought and the reply, less the reply's own `header`."""
    between, found, _ = after_thought.partition(TEXT)
    if not found:
        return "".join(MARKER.findall(after_thought)[:1])
    return between.strip().removesuffix(header).strip() or between.strip()


def _listed_markers(template: ChatTemplate) -> ThoughtMarkers | None:
    """Markers that the template's source mentions, or else that the vocabulary has."""
    vocabulary = " ".join(template.tokenizer.control_texts)
    for text, named in ((template.source, False), (vocabulary, True)):
        pairs = list(_KNOWN_MARKERS)
        if named:
            pairs += [(closing.replace("/", "", 1), closing) for closing in _NAMED_CLOSING.findall(text)]
        for opening, closing in pairs:
            if closing in text or opening in text:
                return ThoughtMarkers(opening, closing, own=True)
    return None


def _headers(template: ChatTemplate, markers: ThoughtMarkers) -> tuple[str, ...]:
    """What the model writes before the words of a reply, alone or beside a call."""
    styled = ChatTemplate(template.tokenizer, template.tools, template.arguments, CallStyle())
    headers = []
    for message in (_REPLYING, calling([_CALL], TEXT)):
        before, found, _ = written_turn(styled, message).partition(TEXT)
        header = markers.after_thoughts(before, False)
        if found and header.strip() and NAME not in before:
            headers.append(header.strip())
    return tuple(dict.fromkeys(headers))


def _always_prompts(template: ChatTemplate) -> bool:
    return template.after_question() == template.after_question(prompt=True)


def _end_ids(template: ChatTemplate, markers: ThoughtMarkers, closing: str) -> frozenset[int]:
    def controls(text: str) -> list[int]:
        return [control.id for control in template.tokenizer.find_controls(text)]

    delta = template.after_question(_REPLYING, Message("user", "more"), prompt=True).partition(TEXT)[2]
    delta = delta.partition("more")[0]
    closers, joiners = controls(closing), controls(delta)
    if pieces(closing)[-1:] == pieces(template.after_question(prompt=True))[-1:] and _always_prompts(
        template
    ):
        closers = closers[:1]  # the rest opens the next turn, which this template always does
    # A template may end the last turn with one more token, or with another, than it ends earlier ones.
    shared = [token for token in closers if token in joiners]
    ends = shared[-1:] or closers[:1] + joiners[:1]
    within_a_turn = controls("".join((markers.opening, markers.closing, *markers.headers)))
    return frozenset(ends).difference(within_a_turn)
