"""Reads an episode back as plain turns, without the policy's chat markup."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from rollgym.core.task import Message, Rendered, Task
from rollgym.core.transcript import SEPARATOR, Transcript
from rollgym.errors import InputError
from rollgym.rollout.segments import Segment
from rollgym.rollout.trajectory import Trajectory


def question_of(task: Task) -> str | None:
    """The task's own words, without the environment's instructions. None if only a rendering is known."""
    if isinstance(task.prompt, str):
        return task.prompt
    if isinstance(own := task.extra.get("question"), str):
        return own
    if isinstance(task.prompt, Rendered):
        return None
    return next((m.content for m in reversed(task.prompt) if m.role == "user"), task.prompt[-1].content)


def turns_of(segments: Sequence[Segment]) -> Iterator[Message]:
    """The conversation after the prompt. An inline observation is part of the assistant's text."""
    text = ""
    for segment in segments:
        if segment.origin == "policy":
            text += segment.text
            text = text[: len(text) - segment.trim]
        elif segment.messages:
            yield from (Message("assistant", text), *segment.messages)
            text = ""
        else:
            text += segment.text
    if segments:
        yield Message("assistant", text)


def transcript_of(episode: Trajectory, separator: str = SEPARATOR) -> Transcript:
    return transcript_from(episode.task_id, episode.question, episode.segments, separator)


def transcript_from(
    task_id: str, question: str | None, segments: Sequence[Segment], separator: str
) -> Transcript:
    """The steps are the policy's alone, so that a process reward model never marks a tool's output."""
    if question is None:
        raise InputError(
            f"task {task_id} has only a prompt that was rendered for the policy, which a scorer must "
            "not read. Pass the prompt as messages, or add a `question` column."
        )
    stretches = groupby(segments, key=lambda segment: segment.origin)
    written = [turn for origin, some in stretches if origin == "policy" for turn in turns_of(list(some))]
    steps = Transcript.of(question, written, separator).steps
    return replace(Transcript.of(question, turns_of(segments), separator), steps=steps)
