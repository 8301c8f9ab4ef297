"""The data of the page's episode viewer."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollgym.analysis.report.comparison import DIRECTIONS, RunComparison, TaskChange
from rollgym.analysis.report.contents import Report, RunReport
from rollgym.analysis.report.page.layout import LaidOut, Layout
from rollgym.analysis.report.page.selection import GroupKey, Selection
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.statistics import at_last_step, graded, grouped, verdict_of
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.secrets.hiding import hide, hide_known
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


class Holdings:
    """What one page of some runs hands on to the next, so that no work is done twice."""

    def __init__(self) -> None:
        #: For each run, by its number, the groups that the last page held.
        self.groups: dict[int, list[GroupKey]] = {}
        # By a run's folder and its tokenizer's name. None stands for one that could not be loaded.
        self._tokenizers: dict[tuple[Path, str | None], Tokenizer | None] = {}
        # By a summary's id. The summary is kept too, so that no other object gets that id.
        self._laid_out: dict[int, tuple[EpisodeSummary, LaidOut]] = {}

    def tokenizer(self, run: LoadedRun) -> Tokenizer | None:
        if not _has_tokens(run):
            return None
        assert run.description
        if (key := (run.folder, run.description.tokenizer)) not in self._tokenizers:
            try:
                self._tokenizers[key] = load_run_tokenizer(run.folder)
            except NoTokenizer:
                self._tokenizers[key] = None
        return self._tokenizers[key]

    def lay_out(self, runs: list[LoadedRun], held: list[tuple[int, EpisodeSummary]]) -> list[LaidOut]:
        """Lay out these episodes, each given with its run's number, and forget all others."""
        layouts = [Layout(run.description, self.tokenizer(run)) for run in runs]
        self._laid_out = {
            id(episode): self._laid_out.get(id(episode)) or (episode, layouts[number].of(episode))
            for number, episode in held
        }
        return [self._laid_out[id(episode)][1] for _, episode in held]


class Viewer:
    """About `most` of a report's episodes, as the page's script reads them."""

    def __init__(self, report: Report, most: int, holdings: Holdings) -> None:
        self._report = report
        self._addresses: dict[int, str] = {}
        self._compared = [_compared_episodes(run, report.comparisons) for run in report.runs]

        selections = [Selection(run.episodes, most // len(report.runs)) for run in report.runs]
        held: list[tuple[int, EpisodeSummary]] = []
        for number, (part, selection) in enumerate(zip(report.parts, selections, strict=True)):
            selection.choose(self._wanted(number, part))
            selection.keep(holdings.groups.get(number, ()))
            chosen = selection.episodes
            self._name_episodes(part.run, chosen)
            held += ((number, episode) for episode in chosen)
        held.sort(key=lambda pair: _display_order(*pair))
        laid_out = holdings.lay_out(report.runs, held)
        holdings.groups = {number: list(selection.chosen) for number, selection in enumerate(selections)}

        ranks = self._ranks()
        self.episodes = [
            self._entry(number, episode)
            | layout.fields
            | {
                "changes": ranks[number, _task_key(episode)],
                "group_size": len(selections[number].groups[episode.group_key]),
            }
            for (number, episode), layout in zip(held, laid_out, strict=True)
        ]
        self.prompts = {digest: text for layout in laid_out for digest, text in layout.prompts.items()}
        self.total = sum(len(run.episodes) for run in report.runs)
        #: Rows of a run's number, split, step, source, status, whether masked, and how many are not held.
        self.left_out = self._count_left_out()
        #: What the reader should know about the viewer.
        self.notes = [
            f"The tokenizer of {run.name} could not be loaded, so its tokens are not told apart."
            for run in report.runs
            if _has_tokens(run) and holdings.tokenizer(run) is None
        ]
        if not all(selection.holds_all_flagged for selection in selections):
            self.notes.append("The flagged episodes are too many for a page, so it holds the latest of them.")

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

    def _ranks(self) -> defaultdict[tuple[int, _TaskKey], dict[str, int]]:
        """Each task's place among those that fell or rose, by run. The first run is in every comparison."""
        ranks: defaultdict[tuple[int, _TaskKey], dict[str, int]] = defaultdict(dict)
        for number, comparison in enumerate(self._report.comparisons, 1):
            for direction in DIRECTIONS:
                for rank, change in enumerate(comparison.tasks_that(direction)):
                    ranks[0, change.key].setdefault(direction, rank)
                    ranks[number, change.key][direction] = rank
        return ranks

    def _name_episodes(self, run: LoadedRun, held: list[EpisodeSummary]) -> None:
        """An address says what the episode is, so that a link still works in a later report of the run."""
        name = run.name if len(self._report.runs) > 1 else None
        wanted, tasks = set(map(id, held)), {episode.task_id for episode in held}
        taken: Counter[str] = Counter()
        for episode in (episode for episode in run.episodes if episode.task_id in tasks):
            parts = (name, episode.split, episode.step, episode.source, episode.task_id, episode.sample)
            address = "/".join(str(part) for part in parts if part is not None)
            # A trainer may play a task in two groups of one step. Those that are not held count too.
            taken[address] += 1
            if id(episode) in wanted:
                self._addresses[id(episode)] = (
                    address if taken[address] == 1 else f"{address}~{taken[address]}"
                )

    def _count_left_out(self) -> list[tuple[object, ...]]:
        counts = Counter(
            (number, episode.split, episode.step, episode.source, episode.status, episode.masked)
            for number, run in enumerate(self._report.runs)
            for episode in run.episodes
            if id(episode) not in self._addresses
        )
        return [(*kind, count) for kind, count in counts.items()]

    def _entry(self, number: int, episode: EpisodeSummary) -> dict[str, Any]:
        verdict = verdict_of(episode)
        # The card gives these metrics in words.
        hidden: set[str] = set(VERDICTS if verdict else ())
        if episode.env_reward is not None:
            hidden |= {"env_reward", "masked"}
        return {
            **{name: getattr(episode, name) for name in _COPIED},
            "reason": episode.reason and hide(episode.reason),
            "address": self.address(episode),
            "run": number,
            "group": episode.group,
            "verdict": verdict and verdict.replace("_", " "),
            "metrics": {name: value for name, value in episode.metrics.items() if name not in hidden},
            "flags": {name: hide_known(evidence) for name, evidence in episode.flags.items()},
        }


def _has_tokens(run: LoadedRun) -> bool:
    return run.description is not None and not run.description.known.chat_api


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
