"""Plays episodes: one, a group, or a stream of many."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from rollgym.concurrency import hangs
from rollgym.core.records import Limits, compacts
from rollgym.core.routing import BySource
from rollgym.core.task import Task, require_task
from rollgym.core.transcript import SEPARATOR
from rollgym.envs.agent import AgentEnv
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import EnvSpec, Route, is_mix, make_env
from rollgym.errors import InputError
from rollgym.formats.calls import ParseCalls
from rollgym.formats.chat_format import ChatFormat
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.chat.model import ChatModel
from rollgym.policies.names import engines_policy
from rollgym.policies.policy import Policy, Sampling
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.compaction import check_context_limit
from rollgym.rollout.context.decoders import Decoders
from rollgym.rollout.context.framing import Framing, PromptTooLong
from rollgym.rollout.context.markers import compile_choices, marker_ids
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.distinct import DistinctGroups, group_sizes, samples_to_play
from rollgym.rollout.epochs import Epochs
from rollgym.rollout.faults.handling import Faults
from rollgym.rollout.gateway.gateway import Gateway
from rollgym.rollout.plan import EpisodePlan, ShouldAbort
from rollgym.rollout.routes import OpenRoute, has_agent, settle_routes
from rollgym.rollout.runner import Runner
from rollgym.rollout.scoring import Scoring, score_of
from rollgym.rollout.search import voting
from rollgym.rollout.search.steps import StepSearch
from rollgym.rollout.shaping import Shape, Shaping
from rollgym.rollout.streaming import FailureLimit, as_finished
from rollgym.rollout.trajectory import Trajectory
from rollgym.scorers.scorer import Scorer

log = logging.getLogger(__name__)


class Engine:
    """Plays episodes of an environment with a policy, many at once.

    Use it as `async with Engine(policy, env) as engine`. Entering checks all that can be checked early.

    `policy` is an SGLang URL or several, `vllm:URL`, `openai:URL`, `hf:MODEL`, `script:FILE`,
    `file.py:Class`, a `Policy` or a `ChatModel`. `calls` is "tags", "auto" for the model's own format,
    "hermes", "llama", or a function that parses them.
    `stream` keeps `concurrency` episodes going, and gives up after `max_failures`
    failed ones in a row. A `scorer` gives `scorer_weight` of the reward. With `step_beam`, each episode of
    `group` and `stream` is the best of a `beam` of that width. `faults` says what becomes of an
    episode that raises or hangs. In a `mix`, a route's own limits and calls outrank the engine's.
    A `shape` gives each finished episode the reward to train on, or masks it.
    """

    def __init__(
        self,
        policy: str | Sequence[str] | Policy | ChatModel,
        env: str | type[Env] | EnvSpec,
        *,
        tokenizer: Any = None,
        limits: Limits | None = None,
        sampling: Sampling | None = None,
        calls: str | ParseCalls = "tags",
        template_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        seed: int | None = None,
        max_failures: int = 32,
        scorer: Scorer | None = None,
        scorer_weight: float = 1.0,
        step_separator: str = SEPARATOR,
        step_beam: int | None = None,
        expand: int = 4,
        faults: Faults | None = None,
        shape: Shape | Sequence[Shape] | None = None,
    ) -> None:
        self.policy = engines_policy(policy)
        self.spec = env if isinstance(env, EnvSpec) else make_env(env)
        self.calls, self.template_args, self.seed = calls, dict(template_args or {}), seed
        self.concurrency = self.policy.concurrency if concurrency is None else concurrency
        _at_least_one(concurrency=self.concurrency, max_failures=max_failures)
        sampling = sampling or Sampling()
        #: In a mix, a temperature that is unset is left to each route.
        self.sampling = sampling if is_mix(self.spec) else _with_temperature(sampling, self.spec)
        self._given_tokenizer, self._given_limits, self.max_failures = tokenizer, limits, max_failures
        self._faults = faults or Faults()
        scorer_seconds = None if self._faults.episode_seconds else hangs.HOOK_SECONDS
        self.scoring = Scoring(scorer, scorer_weight, step_separator, scorer_seconds) if scorer else None
        self.shaping = Shaping.of(shape)
        self.step_beam, self.expand = step_beam, expand
        self._epochs = Epochs(seed)
        self._group_sizes = group_sizes(self.spec)
        self._search = None if step_beam is None else self._step_search(step_beam, expand)
        self._routes()  # so that a wrong one fails here
        #: The (source, id) of each task that `stream` left out because its prompt was too long.
        self.filtered: set[tuple[str, str]] = set()
        #: Set while the engine is open.
        self.runner: Runner | None = None

    async def __aenter__(self) -> Self:
        if self.runner:
            raise RuntimeError("the engine is open already")
        async with AsyncExitStack() as stack:
            routes = await self._open_routes(stack)
            if self.scoring:
                await stack.enter_async_context(self.scoring.scorer)
            self.runner = Runner(routes, self.seed, self.scoring, self._search, self._faults, self.shaping)
            stack.push_async_callback(self.runner.aclose)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.runner = None
        await self._stack.aclose()

    @property
    def tokenizer(self) -> Tokenizer:
        """The open engine's tokenizer. The transformers one is its `source`."""
        return self._open.routes.values[0].model.tokenizer

    @property
    def limits(self) -> Limits:
        """The limits in force: those given, over the environment's defaults.

        For a mix they are only those given, since each route has its own.
        """
        routes = self._open.routes
        return self._given_limits or Limits() if is_mix(self.spec) else routes.values[0].pool.limits

    @property
    def may_restart(self) -> bool:
        """Whether an episode may have several sequences, as far as its environment and limits tell."""
        return any(
            compacts(route.limits.over(route.spec.defaults.limits))
            or route.spec.env_class.may_restart(route.spec.options)
            for route in settle_routes(self.spec, self._given_limits, self.calls).values
        )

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
        `sampling`, `seed` and each limit that is set replace the engine's, for this episode. A task's
        episodes with the same `group_seed`, which is `seed` by default, get the same environment seed.
        With neither, the engine's seed gives new draws each time that the same sample is played.
        `key` names the episode to the server's router.
        """
        if resume:
            if (resume.source, resume.task_id) != task.key:
                raise InputError(f"cannot resume task {task.label} from an episode of task {resume.task_id}")
            if resume.reward is not None:
                return resume
            sample = resume.sample
        counted = seed is None and group_seed is None
        if counted:
            group_seed = self._epochs.group_seed(require_task(task), [sample], making_up=resume is not None)
        plan = self._open.plan(
            task,
            sample,
            should_abort,
            sampling=sampling,
            limits=limits,
            seed=seed,
            group_seed=group_seed,
            key=key,
        )
        if resume and resume.env_seed is not None:
            plan = plan._replace(env_seed=resume.env_seed)
        episode = await self._open.attempt(plan, resume)
        if counted and episode.reward is None:
            self._epochs.take_back(task, sample)
        return episode

    async def group(
        self, task: Task, n: int, *, should_abort: ShouldAbort | None = None, group_seed: int | None = None
    ) -> list[Trajectory]:
        """Play `n` episodes of one task, and return them in the order of their samples."""
        return await self._group(task, n, should_abort, group_seed)

    async def stream(
        self,
        tasks: Iterable[Task],
        n: int = 1,
        *,
        skip: Container[tuple[str, str, int]] = (),
        should_abort: ShouldAbort | None = None,
        group_seed: int | None = None,
    ) -> AsyncGenerator[Trajectory, None]:
        """Play `n` episodes of each task, and yield them as they finish.

        An episode whose (source, task_id, sample) is in `skip` is not played.

        Once `should_abort()` is true, the running episodes come back aborted and no more are begun.
        A stream that makes up for another's missing samples needs that one's `group_seed`, or a `seed`.
        """
        _at_least_one(n=n)
        runner = self._open
        plans = (plan for task in tasks for plan in self._plans(task, n, should_abort, skip, group_seed))
        failures = FailureLimit(self.max_failures)
        async with aclosing(as_finished(runner, plans, self.concurrency, should_abort)) as finished:
            async for plan, done in finished:
                if isinstance(done.exception(), PromptTooLong):
                    self.filtered.add(plan.task.key)
                    continue
                yield (episode := done.result())
                failures.check(episode)

    async def best_of(self, task: Task, n: int, rule: voting.Rule = "best") -> Trajectory:
        """Play `n` episodes and pick one: by score, by majority, or by a vote weighted by score.

        Failed episodes take no part, and one is returned only if all failed.
        """
        voting.check_rule(rule, scored=self.scoring is not None)
        group = await self._group(task, n, None, None)
        if not (graded := [episode for episode in group if episode.reward is not None]):
            return group[0]
        scores = list(map(score_of, graded))
        answers = [None if rule == "best" else episode.answer for episode in graded]
        with self._open.route(task).pool.borrow(task) as env:
            classes = await voting.classify(answers, env.same_answer)
        picked = voting.pick(rule, range(len(graded)), scores, voting.vote_weights(scores), classes)
        return graded[picked]

    async def beam(self, task: Task, width: int, expand: int = 4) -> list[Trajectory]:
        """Run a step search, and return up to `width` episodes, best first.

        At each step, every branch is continued `expand` times and the scorer picks those that stay.
        """
        plan = self._open.plan(task, group_seed=self._epochs.group_seed(require_task(task), [0]))
        found = await self._open.search(self._step_search(width, expand), plan)
        return [replace(episode, sample=rank) for rank, episode in enumerate(found)]

    async def _group(
        self, task: Task, n: int, should_abort: ShouldAbort | None, group_seed: int | None
    ) -> list[Trajectory]:
        """Every episode is begun and returned, whatever becomes of the others."""
        _at_least_one(n=n)
        plans = self._plans(task, n, should_abort, group_seed=group_seed)
        async with aclosing(as_finished(self._open, plans, self.concurrency)) as finished:
            group = [done.result() async for _, done in finished]
        return sorted(group, key=lambda episode: episode.sample)

    def _plans(
        self,
        task: Task,
        n: int,
        should_abort: ShouldAbort | None,
        skip: Container[tuple[str, str, int]] = (),
        group_seed: int | None = None,
    ) -> Iterator[EpisodePlan]:
        samples = samples_to_play(require_task(task), n, skip, self._group_sizes)
        group_seed = self._epochs.group_seed(task, samples, group_seed, making_up=len(samples) < n)
        return (self._open.plan(task, sample, should_abort, group_seed=group_seed) for sample in samples)

    def _routes(self) -> BySource[Route]:
        return settle_routes(self.spec, self._given_limits, self.calls)

    async def _open_routes(self, stack: AsyncExitStack) -> BySource[OpenRoute]:
        """The environments open first, since they fail sooner than a model loads."""
        routes = self._routes()
        pools = []
        for route in routes.values:
            with blame_route(route.name):
                opening = route.spec.open(limits=route.limits, native_calls=route.calls != "tags")
                pools.append(await stack.enter_async_context(opening))
                if isinstance(self.policy, ChatClient):
                    self._check_chat(route, pools[-1])

        stack.push_async_callback(self.policy.aclose)
        make_model = await self._start_policy()
        opened = []
        for route, pool in zip(routes.values, pools, strict=True):
            with blame_route(route.name):
                sampling = _with_temperature(self.sampling, route.spec)
                model, gateway = make_model(route, pool), None
                if has_agent(route) and isinstance(model, Model):
                    gateway = await stack.enter_async_context(Gateway(model, pool, route.calls))
                opened.append(
                    OpenRoute(route, pool, model, sampling, DistinctGroups.of(model, pool), gateway)
                )
        if self.seed is not None and any(route.sampling.effective_temperature > 0 for route in opened):
            self._warn_if_unseeded()
        return routes.with_values(opened)

    async def _start_policy(self) -> Callable[[Route, Pool[Env]], Model | ChatApi]:
        """Returns the function that fits the started policy to a route."""
        if isinstance(self.policy, ChatClient):
            await self.policy.start()
            return partial(self._chat_api, self.policy)
        given = self._given_tokenizer
        tokenizer = await self.policy.start(
            None if given is None else await asyncio.to_thread(Tokenizer.load, given)
        )
        return partial(self._model, self.policy, tokenizer)

    def _warn_if_unseeded(self) -> None:
        if isinstance(self.policy, ChatClient):
            log.warning("the seed is sent to the chat API, which need not give the same replies for it")
        elif not self.policy.seeded:
            log.warning("a seed repeats a run only on a server with --enable-deterministic-inference")

    def _check_chat(self, route: Route, pool: Pool[Env]) -> None:
        if has_agent(route):
            raise InputError(
                f"{route.spec.name} is an AgentEnv, which records token ids, and a chat API gives none; "
                "use an SGLang URL, vllm:URL or hf:MODEL"
            )
        if self._given_tokenizer is not None:
            raise InputError("a chat API takes text, so it has no use for a tokenizer")
        if route.calls not in ("tags", "auto"):
            raise InputError(
                f"a chat API reads tool calls itself, so calls is tags or auto, not {route.calls!r}"
            )
        if route.limits.overlong:
            raise InputError("a chat API cannot measure a prompt, so it has no use for `overlong`")
        ChatApi.check(pool)

    def _chat_api(self, client: ChatClient, route: Route, pool: Pool[Env]) -> ChatApi:
        api = ChatApi.of(client, pool, self.sampling, self.template_args)
        if self._search:
            api.adapted(pool.limits, self._search.scoring.separator)
        return api

    def _model(self, policy: Policy, tokenizer: Tokenizer, route: Route, pool: Pool[Env]) -> Model:
        """Check that the policy and its template can play this route."""
        check_context_limit(pool.limits, policy)
        # An agent's tools come with its requests, and the gateway sets up their format.
        calls = "tags" if has_agent(route) else route.calls
        chat = ChatFormat(tokenizer, pool.toolbox.tools, calls, self.template_args)
        if role := pool.env_class.observation_role or ("tool" if chat.native else None):
            chat.check(role)
        with pool.borrow() as env:
            marker_ids(tokenizer, env.markers(None))
            tries = compile_choices(tokenizer, env.choices())
        if tries and not policy.scores_candidates:
            raise InputError(
                f"{type(policy).__name__} cannot constrain a turn or run a beam; hf: and SGLang can"
            )
        framing = Framing(tokenizer, chat, pool.limits)
        return Model(policy, tokenizer, framing, Decoders(tokenizer, tries), chat)

    def _step_search(self, width: int, expand: int) -> StepSearch:
        _at_least_one(width=width, expand=expand)
        if self.scoring is None:
            raise InputError("a step search needs a scorer")
        if any(self._group_sizes.values):
            raise InputError("a step search gives each episode its own thought, but these groups share one")
        for spec in (route.spec for route in self._routes().values):
            if issubclass(spec.env_class, AgentEnv):
                raise InputError(f"a step search branches, and the agent of {spec.name} cannot be copied")
            if spec.env_class.snapshot is Env.snapshot:
                raise InputError(f"a step search branches, so {spec.name} needs snapshot() and arestore()")
        return StepSearch(self.scoring, width, expand)

    @property
    def _open(self) -> Runner:
        return runner_of(self)


def runner_of(engine: Engine) -> Runner:
    if engine.runner is None:
        raise RuntimeError("the engine is not open; use it in `async with`")
    return engine.runner


def _with_temperature(sampling: Sampling, spec: EnvSpec) -> Sampling:
    if sampling.temperature is not None:
        return sampling
    return replace(sampling, temperature=spec.defaults.temperature)


def _at_least_one(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")
