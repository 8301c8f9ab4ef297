"""Plays a run's stored turns through its environment again, into a new run folder."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.analysis.regrade.replay import RecordedContext
from rollgym.concurrency.cancelling import in_order
from rollgym.core.records import Action
from rollgym.core.routing import BySource
from rollgym.core.settings import Faults, Limits
from rollgym.core.task import Task, gold_text
from rollgym.envs.agent.env import refuse_agent
from rollgym.envs.env import Env
from rollgym.envs.episode.loop import Graded, play
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import BUILT_IN
from rollgym.errors import EpisodeFailed, InputError, fault_of
from rollgym.formats.calls import UsersSyntax
from rollgym.formats.chat_format import ChatFormat
from rollgym.rollout.episode import with_grade
from rollgym.rollout.group_shaping import GroupShaping, OpenGroup
from rollgym.rollout.routes import open_group_shaping
from rollgym.rollout.scoring import with_score
from rollgym.rollout.search.steps import with_search_tokens
from rollgym.rollout.shaping import load_shapes, taken_back_in
from rollgym.rollout.trajectory import Trajectory, as_failed
from rollgym.rollout.transcripts import question_of
from rollgym.runs.describing import describe_environment, describe_shapes, origin_of
from rollgym.runs.description import read_description, survey
from rollgym.runs.folder import RunFolder, planned_episodes, read_choices, read_episodes, warn_if_unfinished
from rollgym.runs.integrity import require_sampled_ids
from rollgym.runs.origin import Replay, Sources
from rollgym.runs.summary import Summary
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer

log = logging.getLogger(__name__)
_AT_ONCE = 64
_DIFFERENCE = "regrade"


async def regrade(
    sources: Sources,
    replay: Replay,
    tasks: Iterable[Task],
    out: Path,
    *,
    tokenizer: str | None = None,
    progress: Callable[[Summary], None] = lambda summary: None,
) -> Summary:
    """The same call again resumes."""
    folder, settings = sources.folder, sources.settings
    spec, routes, shapes = replay
    if not (settings.n and settings.task_count):
        raise InputError(
            f"{folder} was recorded in training; only a run of `rollgym run` can be graded again"
        )
    if out.resolve() == folder.resolve():
        raise InputError("--out must be a new folder, so that the two gradings can be compared")
    for route in routes.values:
        refuse_agent(route.spec.env_class)
    played = _played_tasks(folder, tasks)

    description = copy.deepcopy(sources.description)
    description.fingerprints["tasks"] = survey(played.values()).fingerprint
    description.origin = origin_of(spec, routes, tasks, shapes)
    description.regraded_from, description.resume_barred = str(folder.absolute()), None
    if spec.name not in BUILT_IN and next(read_episodes(folder)).env_seed is None:
        log.warning("this run stored no seeds, so an environment that draws its problem will draw another")
    warn_if_unfinished(folder)

    with RunFolder(out) as target:
        _refuse_other_episodes(target, folder)
        async with AsyncExitStack() as stack:
            model_tokenizer = None if settings.chat_api else _tokenizer(folder, tokenizer)
            regraders = []
            for route in routes.values:
                with blame_route(route.name):
                    pool = await stack.enter_async_context(route.open())
                    chat = None
                    if model_tokenizer is not None:
                        chat = ChatFormat(
                            model_tokenizer, pool.toolbox.tools, route.calls, settings.template_args
                        )
                    group_shaping = await open_group_shaping(route, Faults(), stack)
                shape = load_shapes(route.shape or ())
                regraders.append(Regrader(pool, chat, played, shape, group_shaping, route.shares_thought))
            pools = routes.with_values([regrader.pool for regrader in regraders])
            describe_environment(description, spec, routes, pools)
            describe_shapes(description, spec, shapes, [regrader.group_shaping for regrader in regraders])
            target.begin(description, read_choices(folder))
            summary = target.summary
            summary.planned = planned_episodes(folder, sources.description)
            summary.filtered = settings.task_count - (summary.planned or 0) // settings.n
            try:
                await _write(routes.with_values(regraders), folder, target, progress)
            finally:
                target.finish()
    return summary


@dataclass(frozen=True)
class Regrader:
    pool: Pool[Env]
    chat: ChatFormat | None
    tasks: Mapping[tuple[str, str], Task]
    shape: Callable[[Trajectory], Trajectory] | None
    group_shaping: GroupShaping | None
    shares_thought: bool

    async def again(self, episode: Trajectory) -> Trajectory:
        if episode.reward is None:
            return episode
        require_sampled_ids(episode)
        task, limits = self.tasks[episode.source, episode.task_id], self.pool.limits
        episode = replace(episode, gold=gold_text(task.answer))  # the task file may have been mended
        context = RecordedContext(episode, list(map(self._reread, episode.actions)), limits.context)
        # The other limits had their effect when the turns were sampled.
        session = Session(
            self.pool.new(), task, seed=episode.env_seed or 0, limits=Limits(turns=limits.turns)
        )
        try:
            outcome = await play(session, context)
        except EpisodeFailed as error:
            return as_failed(episode, fault_of(error), str(error))
        except Exception as error:
            error.add_note(f"while grading task {task.label}, sample {episode.sample}")
            raise
        assert isinstance(outcome, Graded)
        if context.mismatch:
            return as_failed(episode, "setup", context.mismatch)
        graded = _with_new_grade(episode, outcome, context.difference)
        graded = taken_back_in(graded, shares_thought=self.shares_thought)
        return self.shape(graded) if self.shape else graded

    def _reread(self, action: Action) -> Action:
        """A user's own call format may have been mended, so it reads the calls again."""
        if self.chat and isinstance(self.chat.parser.syntax, UsersSyntax):
            return replace(action, calls=self.chat.calls_in(action.text, action.thinking))
        return action


def _with_new_grade(stored: Trajectory, graded: Graded, difference: str | None) -> Trajectory:
    """The scorer is not asked again. Its stored score keeps its share."""
    episode, parts = with_grade(stored, graded), stored.reward_parts
    notes = {_DIFFERENCE: f"{difference} is not what the policy saw"} if difference else {}
    if parts and parts.score is not None:
        episode = with_score(episode, parts.score, parts.scorer_weight, overlong=parts.scorer_overlong)
        notes |= {name: note for name, note in stored.notes.items() if name.startswith("scorer/")}
    if stored.search_tokens is not None:
        episode = with_search_tokens(episode, stored.search_tokens)
    return replace(episode, notes=episode.notes | notes)


async def _write(
    regraders: BySource[Regrader], folder: Path, target: RunFolder, progress: Callable[[Summary], None]
) -> None:
    done, n = set(target.episodes.graded), target.description.known.n or 0
    waiting: Counter[tuple[str, str]] = Counter()
    if any(regrader.group_shaping for regrader in regraders.values):
        waiting.update(one.key[:2] for one in read_episodes(folder) if one.key not in done)
    groups: dict[tuple[str, str], OpenGroup] = {}

    async def again(stored: Trajectory) -> list[Trajectory]:
        regrader, task = regraders.pick(stored.source), stored.key[:2]
        episode = await regrader.again(stored)
        if not regrader.group_shaping:
            return [episode]
        if task not in groups:
            earlier = target.episodes.graded_of(regrader.tasks[task], n)
            groups[task] = OpenGroup(regrader.group_shaping, waiting[task], earlier)
        return await groups[task].add(episode)

    stored = read_episodes(folder, lambda source: regraders.pick(source).chat)
    grading = (again(one) for one in stored if one.key not in done)
    different = 0
    async with aclosing(in_order(grading, _AT_ONCE)) as batches:
        async for episodes in batches:
            for episode in episodes:
                different += _DIFFERENCE in episode.notes
                target.append(episode)
            progress(target.summary)
    if different:
        log.warning(
            "in %d episodes the environment said something else this time; see their notes", different
        )


def _refuse_other_episodes(target: RunFolder, folder: Path) -> None:
    """Equal settings do not make equal runs, so a resume goes by the episodes that are there."""
    stored = {
        (record.key, _as_sampled(record)): record.reward is not None for record in target.stored_episodes()
    }
    if not stored:
        return
    if not read_description(target.path).regraded_from:
        raise InputError(f"{target.path} holds a run of its own; name a new folder with --out")
    keys = {key for key, _ in stored}
    graded = {episode for episode, is_graded in stored.items() if is_graded}
    for record in read_episodes(folder):
        keys.discard(record.key)
        if record.reward is not None:
            graded.discard((record.key, _as_sampled(record)))
    if keys or graded:
        raise InputError(
            f"{target.path} holds a different run: its episodes are not those of {folder}. "
            "Name a new folder with --out"
        )


def _as_sampled(record: Trajectory) -> int:
    """A hash of what grading again leaves as it is."""
    ids = tuple((*sequence.prompt_ids, *sequence.response_ids) for sequence in record.sequences)
    return hash((record.env_seed, ids, *((segment.text, segment.seconds) for segment in record.all_segments)))


def _played_tasks(folder: Path, tasks: Iterable[Task]) -> dict[tuple[str, str], Task]:
    """The run's tasks. Their answers may have been mended, but they must be the same questions."""
    questions = {(record.source, record.task_id): record.question for record in read_episodes(folder)}
    if not questions:
        raise InputError(f"{folder} holds no episodes")
    played = {task.key: task for task in tasks if task.key in questions}
    for (source, task_id), question in questions.items():
        if (task := played.get((source, task_id))) is None:
            raise InputError(
                f"the run played task {task_id} of the source {source!r}, which the task files lack. "
                "A source without a column is its file's name."
            )
        # Ids are often row numbers, which any two files share.
        if question and question.strip() not in (question_of(task) or ""):
            raise InputError(f"task {task.label} is another question now; the run asked {question!r:.100}")
    return played


def _tokenizer(folder: Path, given: str | None) -> Any:
    try:
        return load_run_tokenizer(folder, given)
    except NoTokenizer as error:
        raise InputError(f"{error}; name a copy of the run's tokenizer with --tokenizer") from None
