"""Checks rewards from both sides: wrong responses must earn nothing, and right ones everything."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from rollgym.analysis.graders import RouteGrader, open_graders
from rollgym.analysis.probe.containers import ContainerProbe
from rollgym.analysis.probe.findings import Note, ProbeReport, TaskFindings
from rollgym.analysis.probe.sampling import Sample
from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.records import Reward
from rollgym.core.routing import BySource
from rollgym.core.settings import Settings
from rollgym.core.task import Task
from rollgym.core.text import closing_body, fenced, last_block
from rollgym.envs.code.probes import mutants
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.written import grade_response
from rollgym.envs.probes import is_plain, respellings
from rollgym.envs.spec import EnvSpec
from rollgym.envs.terminal.env import Terminal
from rollgym.errors import EpisodeFailed
from rollgym.rollout.routes import settle_routes

_SHOWN_CHARACTERS = 120


async def probe_tasks(
    spec: EnvSpec,
    settings: Settings,
    sample: Sample,
    *,
    allowed: float = 0.0,
    concurrency: int = 8,
    progress: Callable[[int, int, int], None] = lambda done, total, outages: None,
) -> ProbeReport:
    """Junk may earn up to `allowed`. At most `concurrency` tasks are in memory."""
    routes = settle_routes(spec, settings)
    report = ProbeReport({source: Counter(tasks=count) for source, count in sorted(sample.counts.items())})
    tasks, reading = iter(sample), asyncio.Lock()
    done = outages = 0

    async def next_task() -> Task | None:
        # In a thread, since reading past many large rows would stall the graders and their deadlines.
        async with reading:
            return await asyncio.to_thread(next, tasks, None)

    async def work(graders: BySource[RouteGrader]) -> None:
        nonlocal done, outages
        while task := await next_task():
            outcome, note = await _probe(graders.pick(task.source), task, allowed)
            del task  # before the next one is read
            report.add(outcome, note)
            done, outages = done + 1, outages + (outcome.outage is not None)
            progress(done, len(sample), outages)

    async with open_graders(routes, settings) as graders:
        progress(0, len(sample), 0)
        await gather_or_cancel(work(graders) for _ in range(min(concurrency, len(sample))))
    position = {key: n for n, key in enumerate(sample.keys)}
    report.findings.sort(key=lambda outcome: position[outcome.source, outcome.task_id])
    report.notes.sort(key=lambda note: position[note.source, note.task_id])
    return report


async def _probe(grader: RouteGrader, task: Task, allowed: float) -> tuple[TaskFindings, Note]:
    if issubclass(grader.pool.env_class, Terminal):
        return await ContainerProbe(cast(Pool[Terminal], grader.pool), task, allowed).run(), Note(*task.key)
    return await _TaskProbe(grader, task).run(allowed)


class _TaskProbe:
    def __init__(self, grader: RouteGrader, task: Task) -> None:
        # Junk and references are whole replies, and do not go on with a thought that a template opens.
        self._log_format = grader.log_format and replace(grader.log_format, opens_thought=False)
        self._pool, self._task, self._max_turns = grader.pool, task, grader.max_turns
        self._outcome, self._note = TaskFindings(*task.key), Note(*task.key)

    async def run(self, allowed: float) -> tuple[TaskFindings, Note]:
        task = self._task
        try:
            with self._pool.borrow(task) as env:
                references, junk, respellings = env.references(task), env.junk(task), env.respellings(task)
            self._outcome.has_reference = bool(references)
            await self._try_junk(junk, allowed)
            right = await self._right_reference(references)
            # If the right answer itself earns nothing, its respellings add no news.
            if self._outcome.reference is None:
                await self._try_respellings(respellings)
            if right is not None and not respellings:
                await self._take_notes(right)
        except EpisodeFailed as outage:
            self._outcome.outage = str(outage)
        return self._outcome, self._note

    async def _try_junk(self, junk: dict[str, str | list[str]], allowed: float) -> None:
        for name, response in junk.items():
            earned = (await self._play(f"the junk {name!r}", response)).value
            if earned > allowed:
                self._outcome.junk[name] = earned
                self._outcome.responses[name] = "".join(response)[-_SHOWN_CHARACTERS:]

    async def _right_reference(self, references: list[str]) -> str | None:
        """The first that earns the full reward. If none does, the best reward is recorded."""
        rewards = []
        for response in references:
            rewards.append(await self._play("a reference", response))
            if rewards[-1].value >= 1:
                return response
        self._outcome.reference = max(rewards, key=lambda reward: reward.value, default=None)
        return None

    async def _try_respellings(self, respellings: dict[str, str]) -> None:
        for name, response in respellings.items():
            earned = (await self._play(f"the respelling {name!r}", response)).value
            if earned < 1:
                self._outcome.respellings[name] = earned
                self._outcome.responses[name] = response[-_SHOWN_CHARACTERS:]

    async def _take_notes(self, reference: str) -> None:
        if not isinstance(reference, str):  # a list of turns
            return
        for name, response in respelled(reference).items():
            if (await self._play(f"the respelling {name!r}", response)).value < 1:
                self._note.strict_about.append(name)
        for change, response in mutated(reference).items():
            self._note.mutants += 1
            if (await self._play(f"the mutant at {change}", response)).value >= 1:
                self._note.unnoticed.append(change)

    async def _play(self, name: str, response: str | list[str]) -> Reward:
        try:
            return await grade_response(
                self._pool.new(), self._task, response, self._max_turns, self._log_format, tags_too=True
            )
        except Exception as error:
            error.add_note(f"while grading {name} for task {self._task.label}")
            raise


def respelled(reference: str) -> dict[str, str]:
    """A reference with its plain answer written in other ways. A grader may well mean to refuse those."""
    answer = closing_body(reference, "answer")
    if not answer or not is_plain(answer):
        return {}
    before = reference.rpartition("<answer>")[0]
    return {name: f"{before}<answer>{other}</answer>" for name, other in respellings(answer).items()}


def mutated(reference: str) -> dict[str, str]:
    """A reference that is one block of Python, with one small change. It may still be a right program."""
    source = last_block(reference)
    if not source or reference.strip() != fenced(source).strip():
        return {}
    return {change: fenced(program) for change, program in mutants(source).items()}
