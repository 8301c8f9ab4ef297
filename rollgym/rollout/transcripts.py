"""Reads an episode back as plain turns, without the policy's chat markup."""

from collections.abc import Iterator

from rollgym.core.task import Message, Rendered, Task
from rollgym.core.transcript import SEPARATOR, Transcript
from rollgym.errors import InputError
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


def turns_of(episode: Trajectory) -> Iterator[Message]:
    text = ""
    for segment in episode.segments:
        if segment.origin == "policy":
            text += segment.text
            text = text[: len(text) - segment.trim]
        elif segment.messages:
            yield from (Message("assistant", text), *segment.messages)
            text = ""
        else:
            text += segment.text
    if episode.segments:
        yield Message("assistant", text)


def transcript_of(episode: Trajectory, separator: str = SEPARATOR) -> Transcript:
    if episode.question is None:
        raise InputError(
            f"task {episode.task_id} has only a prompt that was rendered for the policy, which a scorer must "
            "not read. Pass the prompt as messages, or add a `question` column."
        )
    return Transcript.of(episode.question, turns_of(episode), separator)
