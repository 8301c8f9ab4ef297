"""Reads an episode back as plain turns, without the policy's chat markup."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.task import Message, Rendered, Task
from rollgym.core.thoughts import CLOSE, OPEN, THINK_TAGS
from rollgym.core.transcript import SEPARATOR, Transcript, after_thought
from rollgym.errors import InputError
from rollgym.formats.template import calling
from rollgym.rollout.segments import EnvSegment, Segment, as_played
from rollgym.rollout.trajectory import Trajectory

_OWN_TAG = re.compile("<(?=/?(?:think|tool_call)>)")


def question_of(task: Task) -> str | None:
    """The task's own words, without the environment's instructions. None if only a rendering is known."""
    if isinstance(task.prompt, str):
        return task.prompt
    if isinstance(own := task.extra.get("question"), str):
        return own
    if isinstance(task.prompt, Rendered):
        return None
    return next((m.content for m in reversed(task.prompt) if m.role == "user"), task.prompt[-1].content)


def turns_of(segments: Sequence[Segment], *, structured: bool = False) -> Iterator[Message]:
    """The conversation after the prompt. An inline observation is part of the assistant's text.

    With `structured`, native calls are taken out of that text, and become its `tool_calls`. Without it,
    the calls that a chat API took out are written back in.
    """
    text, turn, extra = "", "", dict[str, Any]()
    for segment in segments:
        if segment.origin == "env":
            text, turn = text + turn, ""
            if segment.messages:
                yield from (Message("assistant", text, extra), *segment.messages)
                text, extra = segment.text[len(segment.text) - segment.trim :], {}
            else:
                text += segment.text
        elif structured and segment.message:
            turn, extra = segment.message.content, segment.message.extra
        elif segment.plain is not None:
            turn = segment.plain
        else:
            turn += segment.text
            turn = turn[: len(turn) - segment.trim]
            # A chat API has taken the calls out of the text already.
            if structured and segment.tool_calls:
                extra = calling(segment.tool_calls).extra
            elif segment.tool_calls:
                turn = _with_calls(turn, segment.tool_calls)
    if segments:
        yield Message("assistant", text + turn, extra)


def _with_calls(text: str, calls: Sequence[Call]) -> str:
    """A line for each call, after the text. None can pass for a thought, which a judge does not read."""
    if THINK_TAGS.ends_inside(text, False):
        text += CLOSE
    lines = [text] if text else []
    for call in calls:
        rest = {"arguments": call.arguments} if call.error is None else {"error": call.error}
        body = _OWN_TAG.sub(r"\\u003c", json.dumps({"name": call.name} | rest, ensure_ascii=False))
        lines.append(f"<tool_call>{body}</tool_call>")
    return "\n".join(lines)


def transcript_of(episode: Trajectory, separator: str = SEPARATOR) -> Transcript:
    return transcript_from(episode.task_id, episode.question, as_played(episode.sequences), separator)


def transcript_from(
    task_id: str, question: str | None, segments: Sequence[Segment], separator: str
) -> Transcript:
    """The steps are the policy's alone, so that a process reward model never marks a tool's output."""
    if question is None:
        raise InputError(
            f"task {task_id} has only a prompt that was rendered for the policy, which a scorer must "
            "not read. Pass the prompt as messages, or add a `question` column."
        )
    whole, visible, written = list[Segment](), list[Segment](), list[Message]()
    before: EnvSegment | None = None
    for _, stretch in groupby(segments, key=lambda segment: segment.origin):
        first, *rest = stretch
        if first.origin == "env":
            whole += (first, *rest)
            visible += (first, *rest)
            before = first
            continue
        [turn] = turns_of([first, *rest])
        written.append(turn)
        opened = turn.content
        if first.thinking and not opened.lstrip().startswith(OPEN):
            opened = OPEN + opened
        # After an inline observation, the opening tag stands earlier in the same message.
        goes_on = before is not None and before.text and not before.messages
        whole.append(replace(first, plain=turn.content if goes_on else opened))
        visible.append(replace(first, plain=after_thought(opened)))
    return replace(
        Transcript.of(question, turns_of(whole), separator),
        steps=Transcript.of(question, written, separator).steps,
        visible=tuple(_with_blank_lines(turn, separator) for turn in turns_of(visible)),
    )


def _with_blank_lines(turn: Message, separator: str) -> Message:
    if turn.role != "assistant":
        return turn
    return replace(turn, content=turn.content.replace(separator, SEPARATOR).strip())
