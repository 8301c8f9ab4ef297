"""The data of the page's episode viewer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rollgym.analysis.report.comparison import DIRECTIONS, RunComparison, TaskChange
from rollgym.analysis.report.contents import Report, RunReport
from rollgym.analysis.report.page.layout import Layout
from rollgym.analysis.report.reading import EpisodeSummary, LoadedRun
from rollgym.analysis.report.statistics import at_last_step, graded, grouped, interleaved, verdict_of
from rollgym.core.secrets.hiding import hide, hide_known
from rollgym.core.seeds import draw
from rollgym.envs.code.grader import VERDICTS
from rollgym.policies.tokenizer import Tokenizer
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer

#: How many changed tasks of a comparison the page holds the episodes of, whatever else it holds.
_CHANGES_HELD = {"fell": 50, "rose": 20}
_COPIED = (
    "source",
    "task_id",
    "sample",
    "status",
    "reward",
    "env_reward",
    "masked",
    "step",
    "split",
)

#: A split, a source and a task's id.
_TaskKey = tuple[str, str, str]
_MOST_TOKENS = 1_000_000


class Viewer:
    """About `most` of a report's episodes, as the page's script reads them."""

    def __init__(self, report: Report, most: int) -> None:
        self._report = report
        #: What the reader should know about the viewer.
        self.notes: list[str] = []
        # A prompt that several episodes share is stored once.
        self._prompts: dict[str, int] = {}
        self._addresses: dict[int, str] = {}
        self._compared = [_compared_episodes(run, report.comparisons) for run in report.runs]
        self._layouts = [Layout(self._tokenizer(run), self._prompt_number) for run in report.runs]

        held: list[tuple[int, EpisodeSummary]] = []
        for number, part in enumerate(report.parts):
            chosen = choose_episodes(part.run.episodes, self._wanted(number, part), most // len(report.parts))
            held += ((number, episode) for episode in chosen)
        held.sort(key=lambda pair: _display_order(*pair))
        self._name_episodes(held)
        directions = self._directions()
        self.episodes = [
            self._entry(number, episode) | {"changes": sorted(directions[number, _task_key(episode)])}
            for number, episode in held
        ]

    @property
    def prompts(self) -> list[str]:
        return list(self._prompts)

    def address(self, episode: EpisodeSummary) -> str:
        """The name by which a link opens the episode."""
        return self._addresses[id(episode)]

    def change_address(self, run_number: int, change: TaskChange) -> str | None:
        """That of the episode which shows a change best. None unless the page holds both sides."""
        before, after = (self._compared[number][change.key] for number in (0, run_number))
        if not all(id(episode) in self._addresses for episode in (*before, *after)):
            return None
        pick = min if change.direction == "fell" else max
        metric = self._report.metric
        return self.address(pick(after, key=lambda episode: episode.metrics.get(metric, episode.reward or 0)))

    def _wanted(self, number: int, part: RunReport) -> Iterator[EpisodeSummary]:
        """The episodes that the rest of the page points to."""
        for finding in part.findings:
            yield from finding.examples
        if part.failures:
            yield from (cause.example for cause in part.failures.causes)
        if part.time:
            yield from (slow.episode for slow in part.time.slowest)
        for comparison in self._report.comparisons:
            for direction in DIRECTIONS:
                for change in comparison.tasks_that(direction)[: _CHANGES_HELD[direction]]:
                    yield from self._compared[number].get(change.key, ())

    def _directions(self) -> defaultdict[tuple[int, _TaskKey], set[str]]:
        """Which way each task moved, by run. The first run takes part in every comparison."""
        directions: defaultdict[tuple[int, _TaskKey], set[str]] = defaultdict(set)
        for number, comparison in enumerate(self._report.comparisons, 1):
            for change in comparison.changed:
                directions[0, change.key].add(change.direction)
                directions[number, change.key].add(change.direction)
        return directions

    def _name_episodes(self, held: list[tuple[int, EpisodeSummary]]) -> None:
        """An address says what the episode is, so that a link still works in a later report of the run."""
        runs = self._report.runs
        taken: Counter[str] = Counter()
        for number, episode in held:
            run = runs[number].name if len(runs) > 1 else None
            parts = (run, episode.split, episode.step, episode.source, episode.task_id, episode.sample)
            address = "/".join(str(part) for part in parts if part is not None)
            taken[address] += 1
            # A trainer may play a task in two groups of one step.
            self._addresses[id(episode)] = address if taken[address] == 1 else f"{address}~{taken[address]}"

    def _entry(self, number: int, episode: EpisodeSummary) -> dict[str, Any]:
        verdict = verdict_of(episode)
        # The card gives these metrics in words.
        hidden: set[str] = set(VERDICTS if verdict else ())
        if episode.env_reward is not None:
            hidden |= {"env_reward", "masked"}
        return {
            **{name: getattr(episode, name) for name in _COPIED},
            **self._layouts[number].of(episode),
            "reason": episode.reason and hide(episode.reason),
            "address": self.address(episode),
            "run": number,
            "group": episode.group,
            "verdict": verdict and verdict.replace("_", " "),
            "metrics": {name: value for name, value in episode.metrics.items() if name not in hidden},
        }

    def _prompt_number(self, prompt: str) -> int:
        return self._prompts.setdefault(hide_known(prompt), len(self._prompts))

    def _tokenizer(self, run: LoadedRun) -> Tokenizer | None:
        if not run.description or run.description.known.chat_api:
            return None
        try:
            return load_run_tokenizer(run.folder)
        except NoTokenizer:
            self.notes.append(
                f"The tokenizer of {run.name} could not be loaded, so its tokens are not told apart."
            )
            return None


def _task_key(episode: EpisodeSummary) -> _TaskKey:
    return episode.split or "", episode.source, episode.task_id


def _compared_episodes(
    run: LoadedRun, comparisons: list[RunComparison]
) -> dict[_TaskKey, list[EpisodeSummary]]:
    """For each task, the episodes that a comparison counts."""
    if not comparisons:
        return {}
    return {task: at_last_step(some) for task, some in grouped(graded(run.episodes), _task_key).items()}


def _display_order(run_number: int, episode: EpisodeSummary) -> tuple[Any, ...]:
    task = len(episode.task_id), episode.task_id  # shorter ones first, so that task 9 comes before task 10
    place = episode.split or "", episode.step or 0, episode.source, task
    return place, run_number, episode.group or "", episode.sample


def choose_episodes(
    episodes: Sequence[EpisodeSummary], wanted: Iterable[EpisodeSummary], most: int
) -> list[EpisodeSummary]:
    """Choose about `most` episodes, in whole groups.

    First come the groups of the `wanted` episodes and one of each kind, then a seeded draw from all steps.
    """
    groups = grouped(episodes, lambda episode: episode.group_key)
    kinds = {_kind(episode): episode for episode in episodes}
    needed = dict.fromkeys(episode.group_key for episode in (*wanted, *kinds.values()))
    shuffled = draw(groups.keys() - needed, len(groups))
    drawn = interleaved(shuffled, lambda key: (groups[key][0].split, groups[key][0].step))
    chosen: list[EpisodeSummary] = []
    tokens = 0.0
    for key in (*needed, *drawn):
        if key not in needed and (len(chosen) >= most or tokens >= _MOST_TOKENS):
            break
        chosen += groups[key]
        tokens += sum(map(_response_tokens, groups[key]))
    return chosen


def _kind(episode: EpisodeSummary) -> tuple[object, ...]:
    # A failure's reason is free text, so each could be a kind of its own.
    reason = None if episode.reward is None else episode.reason
    restarted = episode.sequences > 1
    return (
        episode.source,
        episode.split,
        episode.status,
        reason,
        verdict_of(episode),
        episode.masked,
        restarted,
    )


def _response_tokens(episode: EpisodeSummary) -> float:
    return episode.usage.get("sampled_tokens", 0) + episode.usage.get("observation_tokens", 0)
