"""Plays episodes: one, a group, or a stream of many."""

from collections.abc import AsyncGenerator, Container, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self

from msgspec.structs import replace

from rollgym.core.reading_settings import is_default, read_settings
from rollgym.core.settings import RUN, Limits, Sampling, Settings
from rollgym.core.task import Task, require_task
from rollgym.envs.env import Env
from rollgym.envs.spec import EnvSpec, as_spec
from rollgym.errors import InputError, require_at_least_one
from rollgym.formats.template_args import refuse_unread
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.chat.model import ChatModel
from rollgym.policies.names import engines_policy
from rollgym.policies.policy import Policy
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.distinct import group_sizes, samples_to_play
from rollgym.rollout.faults.handling import OutageWatch
from rollgym.rollout.group_shaping import Earlier, OpenGroup, rest_of_group
from rollgym.rollout.plan import Epochs, ShouldAbort
from rollgym.rollout.routes import open_routes, settle_routes, with_anchored_shapes
from rollgym.rollout.runner import Member, Runner
from rollgym.rollout.scheduling.scheduler import Scheduler
from rollgym.rollout.scoring import Scoring, score_of
from rollgym.rollout.search import voting
from rollgym.rollout.search.steps import StepSearch
from rollgym.rollout.trajectory import Trajectory


class Engine:
    """Plays episodes of an environment with a policy, many at once.

    Use it as `async with Engine(policy, env) as engine`. Entering checks all that can be checked early.
    Leaving it, or cancelling a coroutine, aborts the requests on the server.

    `policy` is an SGLang URL or several, `vllm:URL`, `openai:URL`, `hf:MODEL`, `script:FILE`,
    `file.py:Class`, a `Policy` or a `ChatModel`. `env` is a name, a class or the result of `make_env`.

    The keywords are the settings: `limits`, `sampling`, `faults`, `calls`, `template_args`, `tokenizer`,
    `seed`, `concurrency`, `schedule`, `max_failures`, `scorer`, `scorer_weight`, `step_separator`,
    `step_beam`, `expand`, `shape` and `group_shape`. One that could have no effect is refused.
    `scorer` may also be a `Scorer` or a mapping of its arguments, and `tokenizer` a transformers tokenizer.
    """

    def __init__(
        self,
        policy: str | Sequence[str] | Policy | ChatModel,
        env: str | type[Env] | EnvSpec,
        **settings: Any,
    ) -> None:
        # A program may pass on its own flags' defaults, which ask for nothing.
        given = {name: value for name, value in settings.items() if not is_default(name, value)}
        self._set_up(policy, as_spec(env, None), read_settings(given, RUN))

    @classmethod
    def of(cls, policy: Policy | ChatModel | ChatClient, spec: EnvSpec, settings: Settings) -> Self:
        """An engine for settings that have been read already."""
        engine = cls.__new__(cls)
        cls._set_up(engine, policy, spec, settings)
        return engine

    def _set_up(self, policy: Any, spec: EnvSpec, settings: Settings) -> None:
        settings = with_anchored_shapes(settings)
        self.policy, self.spec, self.settings = engines_policy(policy), spec, settings
        self.concurrency = settings.concurrency or self.policy.concurrency
        self.routes = settle_routes(spec, settings)
        self.scoring = Scoring.of(settings)
        self._search = self._step_search(settings.step_beam, settings.expand) if settings.step_beam else None
        self._epochs, self._group_sizes = Epochs(settings.seed), group_sizes(spec)
        #: The (source, id) of each task that `stream` left out because its prompt was too long.
        self.filtered: set[tuple[str, str]] = set()
        #: The template arguments that come from a trainer or a stored run. The template need not read them.
        self.inherited_template_args: set[str] = set()
        #: How many engines are known to share the policy's servers, such as a trainer's workers.
        self.clients = 1
        self._runner: Runner | None = None

    async def __aenter__(self) -> Self:
        if self._runner:
            raise RuntimeError("the engine is open already")
        async with AsyncExitStack() as stack:
            routes = await open_routes(self.routes, self.policy, self.settings, stack)
            if not isinstance(self.policy, ChatClient):  # whose template is the server's
                given = self.settings.template_args
                refuse_unread(
                    routes.values[0].model.tokenizer, given, given.keys() - self.inherited_template_args
                )
            if self.scoring:
                await stack.enter_async_context(self.scoring.scorer)
            scheduler = None
            if isinstance(self.policy, Policy) and self.settings.schedule == "cache":
                scheduler = await Scheduler.of(self.policy, self.clients)
            if scheduler:
                stack.push_async_callback(scheduler.aclose)
            self._runner = Runner(routes, self.settings, self._epochs, self.scoring, self._search, scheduler)
            stack.push_async_callback(self._runner.aclose)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._runner = None
        await self._stack.aclose()

    @property
    def is_open(self) -> bool:
        """Whether the engine is inside its `async with`."""
        return self._runner is not None

    @property
    def runner(self) -> Runner:
        """The open engine's started routes and running episodes."""
        if self._runner is None:
            raise RuntimeError("the engine is not open; use it in `async with`")
        return self._runner

    @property
    def tokenizer(self) -> Tokenizer:
        """The open engine's tokenizer. The transformers one is its `source`."""
        return self.runner.routes.values[0].model.tokenizer

    @property
    def may_restart(self) -> bool:
        """Whether an episode may have several sequences, as far as its environment and limits tell."""
        return any(route.may_restart for route in self.routes.values)

    async def run(
        self,
        task: Task,
        *,
        sample: int = 0,
        resume: Trajectory | None = None,
        should_abort: ShouldAbort | None = None,
        sampling: Sampling | None = None,
        limits: Limits | None = None,
        seed: int | None = None,
        group_seed: int | None = None,
        key: str | None = None,
    ) -> Trajectory:
        """Play one episode, or go on with an aborted one. A finished `resume` is returned as it is.

        Once `should_abort()` is true, the episode ends as `aborted`, in mid-turn if it is generating.
        That is asked before each generation, and every 0.1 s during one.

        `sampling`, `seed` and each limit that is set replace the engine's, for this episode. A task's
        episodes with the same `group_seed`, which is `seed` by default, get the same environment seed.
        With neither, the engine's seed gives new draws each time that the same sample is played.
        `key` names the episode to the server's router, and must differ from every other running episode's.
        `concurrency` does not cap calls of this method.
        """
        self._refuse_group_shape(task, "run")
        own: dict[str, Any] = {"sampling": sampling, "limits": limits, "seed": seed, "key": key}
        return await self.runner.run(task, sample, resume, should_abort, group_seed=group_seed, **own)

    async def group(
        self, task: Task, n: int, *, should_abort: ShouldAbort | None = None, group_seed: int | None = None
    ) -> list[Trajectory]:
        """Play `n` episodes of one task, and return them in the order of their samples."""
        members = self._members(task, n, should_abort, group_seed=group_seed)
        async with aclosing(self.runner.as_finished(members, self.concurrency)) as finished:
            group = [episode async for _, done in finished for episode in done.result()]
        return sorted(group, key=lambda episode: episode.sample)

    async def stream(
        self,
        tasks: Iterable[Task],
        n: int = 1,
        *,
        skip: Container[tuple[str, str, int]] = (),
        should_abort: ShouldAbort | None = None,
        group_seed: int | None = None,
        earlier: Earlier | None = None,
    ) -> AsyncGenerator[Trajectory, None]:
        """Play `n` episodes of each task, and yield them as they finish. The tasks are read lazily.

        An episode whose (source, task_id, sample) is in `skip` is not played.

        Once `should_abort()` is true, the running episodes come back aborted and no more are begun.
        A stream that makes up for another's missing samples needs that one's `group_seed`, or a `seed`.

        Under a `group_shape`, a task's episodes are yielded together. If some are skipped, `earlier(task)`
        must give the graded ones among those. They are shaped again with the rest, and yielded again.
        """
        require_at_least_one(n=n)
        newest: OpenGroup | None = None

        def members() -> Iterator[Member]:
            nonlocal newest
            for task in tasks:
                for plan, group in self._members(task, n, should_abort, skip, group_seed, earlier):
                    newest = group
                    yield plan, group

        outages = OutageWatch(self.settings.max_failures)
        async with aclosing(self.runner.as_finished(members(), self.concurrency, should_abort)) as finished:
            async for (plan, group), done in finished:
                if isinstance(done.exception(), PromptTooLong):
                    self.filtered.add(plan.task.key)
                    episodes = await group.leave() if group else []
                else:
                    episodes = done.result()
                for episode in episodes:
                    yield episode
                for episode in episodes:
                    outages.check(episode)
        if newest:  # of which an abort may have let only some begin
            for episode in await newest.close():
                yield episode

    async def best_of(self, task: Task, n: int, rule: voting.Rule = "best") -> Trajectory:
        """Play `n` episodes and pick one: by score, by majority, or by a vote weighted by score.

        Failed episodes take no part, and one is returned only if all failed.
        """
        voting.check_rule(rule, scored=self.scoring is not None)
        group = await self.group(task, n)
        if not (graded := [episode for episode in group if episode.reward is not None]):
            return group[0]
        scores = list(map(score_of, graded))
        answers = [None if rule == "best" else episode.answer for episode in graded]
        with self.runner.route(task).pool.borrow(task) as env:
            classes = await voting.classify(answers, env.same_answer)
        picked = voting.pick(rule, range(len(graded)), scores, voting.vote_weights(scores), classes)
        return graded[picked]

    async def beam(self, task: Task, width: int, expand: int = 4) -> list[Trajectory]:
        """Run a step search, and return up to `width` episodes, best first.

        At each step, every branch is continued `expand` times and the scorer picks those that stay.
        """
        self._refuse_group_shape(task, "beam")
        plan = self.runner.plan(task, group_seed=self._epochs.group_seed(require_task(task), [0]))
        found = await self.runner.search(self._step_search(width, expand), plan)
        return [replace(episode, sample=rank) for rank, episode in enumerate(found)]

    def _members(
        self,
        task: Task,
        n: int,
        should_abort: ShouldAbort | None,
        skip: Container[tuple[str, str, int]] = (),
        group_seed: int | None = None,
        earlier: Earlier | None = None,
    ) -> Iterator[Member]:
        require_at_least_one(n=n)
        samples = samples_to_play(require_task(task), n, skip, self._group_sizes)
        group_seed = self._epochs.group_seed(task, samples, group_seed, making_up=len(samples) < n)
        group = self.runner.open_group(
            task, len(samples), rest_of_group(self.routes, task, samples, n, earlier)
        )
        return ((self.runner.plan(task, one, should_abort, group_seed=group_seed), group) for one in samples)

    def _refuse_group_shape(self, task: Task, method: str) -> None:
        if self.runner.route(require_task(task)).group_shaping:
            raise InputError(
                f"a group shape needs a whole group, so call `group` or `stream`, and not `{method}`"
            )

    def _step_search(self, width: int, expand: int) -> StepSearch:
        require_at_least_one(width=width, expand=expand)
        if self.scoring is None:
            raise InputError("a step search needs a scorer")
        if any(group_sizes(self.spec).values):
            raise InputError("a step search gives each episode its own thought, but these groups share one")
        for route in self.routes.values:
            spec = route.spec
            if route.has_agent:
                raise InputError(f"a step search branches, and the agent of {spec.name} cannot be copied")
            if spec.env_class.snapshot is Env.snapshot:
                raise InputError(f"a step search branches, so {spec.name} needs snapshot() and arestore()")
        return StepSearch(self.scoring, width, expand)
