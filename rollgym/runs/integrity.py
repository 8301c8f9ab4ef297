"""What a sound run folder holds. Every reader goes through these checks, so none meets a damaged one."""

from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rollgym.errors import InputError
from rollgym.rollout.columns import check_checksums
from rollgym.rollout.trajectory import Trajectory, decode
from rollgym.rollout.upgrade import FormatOf, upgrade_episode
from rollgym.runs.description import LARGEST, Count, Description

_TOO_LARGE_TO_SQUARE = 1e150


class _Overlong(Struct):
    filtered: Count = 0


class Counts(Struct):
    """The parts of summary.json that readers rely on."""

    episodes: Count = 0
    finished: bool = False
    planned: Count | None = None
    wall_seconds: Annotated[float, Meta(ge=0, le=_TOO_LARGE_TO_SQUARE)] | None = None
    overlong_prompts: _Overlong = msgspec.field(default_factory=_Overlong)

    @property
    def written(self) -> int:
        """How many episodes the folder must hold. It holds more if the run went on after this summary."""
        return max(self.episodes, self.planned or 0) if self.finished else self.episodes


class EpisodeDecoder:
    """Decodes a line of the run that `description` describes, and refuses one that cannot be right."""

    def __init__(self, description: Description, format_of: FormatOf | None = None) -> None:
        #: None for a training record, which has no plan.
        self._n = description.known.n
        launches = [one.settings for one in (description, *description.other_settings)]
        self._upgrade = partial(upgrade_episode, launches=launches, format_of=format_of)

    def __call__(self, line: bytes) -> Trajectory:
        episode = decode(line, self._upgrade)
        if misfit := self._misfit(episode):
            raise InputError(f"{episode.label}: {misfit}")
        return episode

    def _misfit(self, episode: Trajectory) -> str | None:
        if not 0 <= episode.sample <= (self._n - 1 if self._n else LARGEST):
            return "the run has no sample of this number"
        if max(map(abs, (episode.reward or 0, *episode.metrics.values()))) > _TOO_LARGE_TO_SQUARE:
            return "its reward or a metric is too large to take statistics of"
        if self._n and episode.split:
            return "it was recorded in training, and this run was not"
        return None


def require_sampled_ids(record: Trajectory) -> None:
    """Refuse an episode whose ids have changed, before they are graded or exported."""
    for sequence in record.sequences:
        if problem := next(check_checksums(sequence), None):
            raise InputError(problem.describe(record.label))
