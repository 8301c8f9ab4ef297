"""What a sound run folder holds. Every reader goes through these checks, so none meets a damaged one."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollgym.data.bounds import is_too_deep
from rollgym.errors import InputError
from rollgym.rollout.columns import check_checksums
from rollgym.rollout.trajectory import Trajectory, decode
from rollgym.rollout.upgrade import FormatOf, upgrade_episode
from rollgym.runs.score_cache import FORMAT

# Far more than settings need, and few enough to copy and compare without running out of stack.
_DEEPEST = 64
_LARGEST = 2**63 - 1
_TOO_LARGE_TO_SQUARE = 1e150
_Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
_Positive = Annotated[int, Meta(ge=1, le=_LARGEST)]
# Not `Limits`, since a program may have given 1e3 for a count.
_Limits = dict[str, float | str | None]


class _Route(Struct):
    env: str
    name: str
    options: dict[str, Any]
    limits: _Limits
    calls: str


class _Scorer(Struct):
    weight: Annotated[float, Meta(ge=0, le=1)]


class _Settings(Struct):
    env: str = ""
    options: dict[str, Any] = {}
    limits: _Limits = {}
    calls: str = "tags"
    n: _Positive | None = None
    task_count: _Count | None = None
    seed: int | None = None
    template_args: dict[str, Any] = {}
    scorer: _Scorer | None = None
    shape: list[str] = []
    routes: dict[str, _Route] = {}
    step_search: dict[str, Any] | None = None
    chat_api: dict[str, Any] = {}


class Description(Struct):
    """The parts of run.json that readers rely on."""

    settings: _Settings
    fingerprints: dict[str, str | None] = {}
    default_options: list[str] = []
    routes_default_options: dict[str, list[str]] = {}
    group_seed: int = 0
    tokenizer: str | None = None
    precision: str | None = None
    history: list[Any] = []
    versions: dict[str, Any] = {}
    other_settings: "list[Description]" = []


class _Overlong(Struct):
    filtered: _Count = 0


class Counts(Struct):
    """The parts of summary.json that readers rely on."""

    episodes: _Count = 0
    finished: bool = False
    planned: _Count | None = None
    overlong_prompts: _Overlong = msgspec.field(default_factory=_Overlong)

    @property
    def written(self) -> int:
        """How many episodes the folder must hold. It holds more if the run went on after this summary."""
        return max(self.episodes, self.planned or 0) if self.finished else self.episodes


def read_json(path: Path, parts: type[Description | Counts]) -> dict[str, Any]:
    """The whole content of run.json or summary.json, once its `parts` are known to be sound."""
    try:
        stored = json.loads(path.read_bytes())  # which, unlike msgspec, takes a limit of Infinity
        number = msgspec.convert(stored, dict).get("format")
        if is_too_deep(stored, _DEEPEST):
            raise RecursionError
        if number == FORMAT:
            msgspec.convert(stored, parts)
            return dict(stored)
    except RecursionError:
        raise InputError(f"{path} is damaged: it is nested too deeply") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    raise InputError(f"{path} has format {number!r:.40}, and this rollgym reads {FORMAT}")


class EpisodeDecoder:
    """Decodes a line of the run that `description` describes, and refuses one that cannot be right."""

    def __init__(self, description: dict[str, Any], format_of: FormatOf | None = None) -> None:
        #: None for a training record, which has no plan.
        self._n: int | None = description["settings"].get("n")
        launches = [one["settings"] for one in (description, *description.get("other_settings", ()))]
        self._upgrade = partial(upgrade_episode, launches=launches, format_of=format_of)

    def __call__(self, line: bytes) -> Trajectory:
        episode = decode(line, self._upgrade)
        if misfit := self._misfit(episode):
            raise InputError(f"{episode.label}: {misfit}")
        return episode

    def _misfit(self, episode: Trajectory) -> str | None:
        if not 0 <= episode.sample <= (self._n - 1 if self._n else _LARGEST):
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
