"""Plays episodes: one, a group, or a stream of many."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Callable, Container, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from itertools import islice
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.records import Limits
from rollgym.core.task import Task
from rollgym.core.transcript import SEPARATOR
from rollgym.envs.env import Env
from rollgym.envs.spec import EnvSpec, make_env
from rollgym.errors import InputError, Unavailable
from rollgym.formats.calls import call_parser
from rollgym.formats.template import ChatTemplate
from rollgym.policies.names import make_policy
from rollgym.policies.policy import Policy, Sampling
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.aborts import POLL_SECONDS, AbortRelay
from rollgym.rollout.assignment import Assignment
from rollgym.rollout.context.framing import Framing, PromptTooLong
from rollgym.rollout.episode import STEP, Episode, Stage, derive_seed
from rollgym.rollout.judging import Judge
from rollgym.rollout.markers import compile_choices, marker_ids
from rollgym.rollout.search import steps as step_search
from rollgym.rollout.search import voting as selection
from rollgym.rollout.trajectory import Trajectory
from rollgym.scorers.scorer import Scorer

log = logging.getLogger(__name__)
T = TypeVar("T")
ShouldAbort = Callable[[], bool]

_STALLS = 8


class Engine:
    """Use as `async with Engine(policy, env) as engine`. Entering checks everything that can be checked.

    `policy` is an SGLang URL or several, `hf:MODEL`, `script:FILE` or a `Policy`. `calls` is "tags",
    "hermes" or "llama". `stream` keeps `concurrency` episodes going, and gives up after `max_failures`
    failed ones in a row. A `scorer` gives `scorer_weight` of the reward. With `step_beam`, each episode of
    `group` and `stream` is the best of a `beam` of that width.
    """

    def __init__(
        self,
        policy: str | Sequence[str] | Policy,
        env: str | type[Env] | EnvSpec,
        *,
        tokenizer: Any = None,
        limits: Limits | None = None,
        sampling: Sampling | None = None,
        calls: str = "tags",
        template_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        seed: int | None = None,
        max_failures: int = 32,
        scorer: Scorer | None = None,
        scorer_weight: float = 1.0,
        step_separator: str = SEPARATOR,
        step_beam: int | None = None,
        expand: int = 4,
    ) -> None:
        self.policy = make_policy(policy)
        self.spec = env if isinstance(env, EnvSpec) else make_env(env)
        self.calls, self.template_args, self.seed = calls, dict(template_args or {}), seed
        self.concurrency = self.policy.concurrency if concurrency is None else concurrency
        _at_least_one(concurrency=self.concurrency, max_failures=max_failures)
        sampling = sampling or Sampling()
        unset = sampling.temperature is None
        self.sampling = replace(sampling, temperature=self.spec.defaults.temperature) if unset else sampling
        self._given_tokenizer, self._given_limits, self._max_failures = tokenizer, limits, max_failures
        self._judge = Judge(scorer, scorer_weight, step_separator) if scorer else None
        self.step_beam, self.expand = step_beam, expand
        if step_beam is not None:
            self._searching_judge(step_beam, expand)
        self._parse_calls = call_parser(calls)
        if self._parse_calls and not self.spec.tools:
            raise InputError(
                f"calls={calls} needs an environment that lists tools; {self.spec.name} has none"
            )
        #: The (source, id) of each task that `stream` left out because its prompt was too long.
        self.filtered: set[tuple[str, str]] = set()
        self._stage: Stage | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        if self._stage:
            raise RuntimeError("the engine is open already")
        kind, native = self.spec.env_class, self._parse_calls is not None
        async with AsyncExitStack() as stack:
            self._pool = await stack.enter_async_context(
                self.spec.open(limits=self._given_limits, native_calls=native)
            )
            given = self._given_tokenizer
            stack.push_async_callback(self.policy.aclose)
            tokenizer = await self.policy.start(
                None if given is None else await asyncio.to_thread(Tokenizer.load, given)
            )
            template = ChatTemplate(tokenizer, self.spec.tools if native else (), self.template_args)
            if role := kind.observation_role or ("tool" if native else None):
                template.check(role)
            limits, env = self._pool.limits, self._pool.new()
            marker_ids(tokenizer, env.markers(None))
            if (tries := compile_choices(tokenizer, env.choices())) and not self.policy.scores_candidates:
                raise InputError(
                    f"{type(self.policy).__name__} cannot constrain a turn or run a beam; hf: and SGLang can"
                )
            if self._judge:
                await stack.enter_async_context(self._judge.scorer)
            framing = Framing(tokenizer, template, limits)
            self._stage = Stage(
                self.policy, tokenizer, framing, limits, self.sampling, self._parse_calls, tries, self._judge
            )
            self._aborts = AbortRelay(self.policy, self._spawn)
            self._stack = stack.pop_all()
        if self.seed is not None and self.sampling.effective_temperature and not self.policy.seeded:
            log.warning("the server ignores seeds unless it is started with --enable-deterministic-inference")
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stage = None
        async with self._stack:
            await cancel_all(self._tasks)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._open_stage.tokenizer

    @property
    def limits(self) -> Limits:
        """The limits in force: those given, over the environment's defaults."""
        return self._open_stage.limits

    async def run(
        self,
        task: Task,
        *,
        sample: int = 0,
        resume: Trajectory | None = None,
        should_abort: ShouldAbort | None = None,
    ) -> Trajectory:
        """Play one episode, or go on with an aborted one. A finished `resume` is returned as it is.

        Once `should_abort()` is true, the episode ends as `aborted`, in mid-turn if it is generating.
        """
        return await self._play(Assignment(task, sample, should_abort), resume)

    async def _play(self, assignment: Assignment, resume: Trajectory | None) -> Trajectory:
        task, sample, should_abort = assignment.task, assignment.sample, assignment.should_abort
        if resume:
            if (resume.source, resume.task_id) != task.key:
                raise InputError(f"cannot resume task {task.label} from an episode of task {resume.task_id}")
            if resume.reward is not None:
                return resume
            sample = resume.sample
        episode = Episode(
            assignment.adjust(self._open_stage),
            self._pool.new(),
            task,
            sample,
            key=assignment.key or os.urandom(8).hex(),
            seed=derive_seed(self._seed_for(assignment), *task.key, sample),
            should_abort=should_abort,
            pause=assignment.pause,
            branch=assignment.branch,
        )
        if should_abort:
            self._aborts.watch(episode.key, should_abort)
        try:
            return await episode.play(resume)
        except Exception as error:
            error.add_note(f"while playing task {task.label}, sample {sample}")
            raise
        finally:
            self._aborts.forget(episode.key)

    async def group(self, task: Task, n: int, *, should_abort: ShouldAbort | None = None) -> list[Trajectory]:
        """`n` episodes of one task, in the order of their samples."""
        async with aclosing(self._stream([task], n, (), should_abort, whole=True)) as episodes:
            return sorted([episode async for episode in episodes], key=lambda episode: episode.sample)

    async def best_of(self, task: Task, n: int, rule: selection.Rule = "best") -> Trajectory:
        """The pick among `n` episodes: by score, by majority, or by a vote weighted by score.

        Failed episodes take no part, and one is returned only if all failed.
        """
        selection.check_rule(rule, scored=self._judge is not None)
        group = await self.group(task, n)
        if not (graded := [episode for episode in group if episode.reward is not None]):
            return group[0]
        scores = [episode.metrics.get("scorer", 0.0) for episode in graded]
        answers = [None if rule == "best" else episode.answer for episode in graded]
        classes = await selection.classify(answers, self._pool.new().same_answer)
        weights = selection.vote_weights(scores)
        return graded[selection.pick(rule, range(len(graded)), scores, weights, classes)]

    async def beam(self, task: Task, width: int, expand: int = 4) -> list[Trajectory]:
        """Up to `width` episodes, best first. At each step every branch is continued `expand` times."""
        found = await self._search(Assignment(task), width, expand)
        return [replace(episode, sample=rank) for rank, episode in enumerate(found)]

    async def _search(self, assignment: Assignment, width: int, expand: int) -> list[Trajectory]:
        judge = self._searching_judge(width, expand)
        assignment = assignment._replace(seed=derive_seed(self._seed_for(assignment), *assignment.task.key))
        return await step_search.search(self._see_through, judge, assignment, width, expand)

    def _searching_judge(self, width: int, expand: int) -> Judge:
        _at_least_one(width=width, expand=expand)
        if self._judge is None:
            raise InputError("a step search needs a scorer")
        if self.spec.env_class.snapshot is Env.snapshot:
            raise InputError(f"a step search branches, so {self.spec.name} needs snapshot() and arestore()")
        return self._judge

    async def _one_result(self, assignment: Assignment) -> Trajectory:
        if self.step_beam is None:
            return await self._see_through(assignment)
        return (await self._search(assignment, self.step_beam, self.expand))[0]

    def _seed_for(self, assignment: Assignment) -> object:
        return next((seed for seed in (assignment.seed, self.seed) if seed is not None), os.urandom(8))

    def stream(
        self,
        tasks: Iterable[Task],
        n: int = 1,
        *,
        skip: Container[tuple[str, str, int]] = (),
        should_abort: ShouldAbort | None = None,
    ) -> AsyncGenerator[Trajectory, None]:
        """`n` episodes of each task, as they finish, less those whose (source, task_id, sample) is in `skip`.

        Once `should_abort()` is true, the running episodes come back aborted and no more are begun.
        """
        return self._stream(tasks, n, skip, should_abort, whole=False)

    async def _stream(
        self,
        tasks: Iterable[Task],
        n: int,
        skip: Container[tuple[str, str, int]],
        should_abort: ShouldAbort | None,
        *,
        whole: bool,
    ) -> AsyncGenerator[Trajectory, None]:
        """With `whole`, every episode is begun and returned, whatever becomes of the others."""
        _at_least_one(n=n)
        waiting = ((task, sample) for task in tasks for sample in range(n) if (*task.key, sample) not in skip)
        running: dict[asyncio.Task[Trajectory], tuple[str, str]] = {}
        finished: asyncio.Queue[asyncio.Task[Trajectory]] = asyncio.Queue()
        failures = 0
        try:
            while True:
                if whole or not (should_abort and should_abort()):
                    for task, sample in islice(waiting, self.concurrency - len(running)):
                        playing = self._spawn(self._one_result(Assignment(task, sample, should_abort)))
                        playing.add_done_callback(finished.put_nowait)
                        running[playing] = task.key
                if not running:
                    return
                done = await finished.get()
                key = running.pop(done)
                if isinstance(done.exception(), PromptTooLong) and not whole:
                    self.filtered.add(key)
                    continue
                yield (episode := done.result())
                failures = 0 if whole else self._count_failures(failures, episode)
        finally:
            await cancel_all(running)

    def _count_failures(self, before: int, episode: Trajectory) -> int:
        failures = before + 1 if episode.status == "failed" else 0
        if failures >= self._max_failures:
            raise Unavailable(f"stopped after {failures} failed episodes in a row: {episode.reason}")
        return failures

    async def _inspect(self, question: Callable[["Engine"], T]) -> T:
        """The same call as a `RayEngine` has, whose open engines are in other processes."""
        return question(self)

    async def _see_through(self, assignment: Assignment, episode: Trajectory | None = None) -> Trajectory:
        """Go on after aborts that the caller did not ask for, such as a server's pause to load weights."""
        should_abort, kept, stalls = assignment.should_abort, 0, 0
        while True:
            episode = await self._play(assignment, episode)
            if episode.status != "aborted" or episode.reason == STEP or (should_abort and should_abort()):
                return episode
            before, kept = kept, len(episode.response_ids) if episode.checkpoint else 0
            stalls = 0 if kept > before else stalls + 1
            if stalls > _STALLS:
                return replace(
                    episode, status="failed", reason="the server kept aborting it", checkpoint=None
                )
            await asyncio.sleep(POLL_SECONDS * stalls)

    def _spawn(self, coroutine: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def _open_stage(self) -> Stage:
        if self._stage is None:
            raise RuntimeError("the engine is not open; use it in `async with`")
        return self._stage


def _at_least_one(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")
