"""Has the episodes of a group wait for each other, for their group shape. V1 plays them in one worker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from rollgym.rollout.trajectory import Trajectory

ShapeGroup = Callable[[Sequence[Trajectory]], Awaitable[list[Trajectory]]]


@dataclass
class _Meeting:
    #: How many of the group's loops have yet to end their episodes.
    left: int
    episodes: list[Trajectory] = field(default_factory=list)
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    #: What has ended the group: the first error of an episode, or that of the shape.
    error: BaseException | None = None


_meetings: dict[str, _Meeting] = {}


async def with_its_group(
    group: str, size: int, playing: Awaitable[Trajectory], shape: ShapeGroup
) -> Trajectory:
    """Play an episode, and return it once all `size` of its group have been shaped together."""
    meeting = _meetings.setdefault(group, _Meeting(size))
    try:
        try:
            episode = await playing
        finally:
            meeting.left -= 1
            if not meeting.left:
                del _meetings[group]
        meeting.episodes.append(episode)
        if len(meeting.episodes) == size:
            meeting.episodes = await shape(meeting.episodes)
            meeting.is_over.set()
    except BaseException as error:
        meeting.error = meeting.error or error
        meeting.is_over.set()
        raise
    await meeting.is_over.wait()
    if meeting.error:
        raise meeting.error
    return next(shaped for shaped in meeting.episodes if shaped.sample == episode.sample)
