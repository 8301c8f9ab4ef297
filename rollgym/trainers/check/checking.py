"""Opens what a trainer's worker would open, one route at a time and with no model."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from yarl import URL

from rollgym.core.reading_settings import read_settings
from rollgym.core.settings import TRAINERS, Limits, Settings
from rollgym.core.task import Task
from rollgym.data.rows import Columns
from rollgym.devices import explicit_devices
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session
from rollgym.envs.spec import EnvSpec, Route, as_spec
from rollgym.errors import InputError, Problems, Unavailable
from rollgym.net import is_loopback, parse_url, shown
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.policies.tokenizer import Tokenizer
from rollgym.retrieval.client import RetrieveClient
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.group_shaping import group_function
from rollgym.rollout.routes import settle_routes
from rollgym.rollout.shaping import load_shapes
from rollgym.runs.recording import check_folder
from rollgym.scorers.scorer import make_scorer
from rollgym.trainers.check.findings import Findings
from rollgym.trainers.check.rows import NATIVE_TAG, Reader, read_all
from rollgym.trainers.player import Player
from rollgym.trainers.settings_file import Entry, read_entries
from rollgym.trainers.slime.flags import NORMALIZE
from rollgym.trainers.verl.settings import HOOKS, MANAGER

#: A task, and the call tags that its prompt names.
Sample = tuple[Task, frozenset[str]]
#: What keeps failed episodes out of each trainer's baselines. It is not in the file that is checked.
_LAUNCH_NEEDS = {
    "slime": f"--custom-reward-post-process-path {NORMALIZE}",
    "verl": f"++{MANAGER}={HOOKS}.Manager, and for GRPO algorithm.adv_estimator=rollgym_grpo",
    "trl": "reward_funcs=rollgym.trainers.trl.reward_func, if the trainer is TRL",
}
_URL = re.compile(r"https?://[^\s,]+")


class _NoModel(Policy):
    """Aborts every turn, so that an episode goes no further than its prompt."""

    scores_candidates = True

    async def generate(self, request: Request) -> Generation:
        return Generation([], [], "abort")


@dataclass
class Check:
    """`seconds` is how long each route, and the scorer, may take to open and answer."""

    files: Sequence[Path] = ()
    columns: Columns = field(default_factory=dict)
    limit: int | None = None
    tokenizer: str | None = None
    nodes: int = 1
    seconds: float = 30.0
    findings: Findings = field(default_factory=Findings)
    _tokenizer: Tokenizer | None = field(init=False, default=None)

    async def run(self, path: Path) -> Findings:
        findings, entries = self.findings, read_entries(path)
        configs, readers = {}, {}
        for entry in entries:
            if entry.settings is not None and (config := self._read_settings(entry)):
                configs[entry.name], readers[entry.name] = config, Reader(config[0])

        findings.notes.append(f"the launch is refused without {_LAUNCH_NEEDS[entries[0].trainer]}")
        if self.files:
            read_all(self.files, self.columns, self.limit, entries, readers, findings)
        else:
            findings.notes.append("without --tasks, no row or prompt was checked")
        if self.tokenizer is None:
            findings.notes.append("without --tokenizer, the chat template was not checked")
        else:
            with findings.catch("the tokenizer"):
                self._tokenizer = Tokenizer.load(self.tokenizer)

        for entry in entries:
            if entry.name in configs:
                await self._check_entry(entry, *configs[entry.name], readers[entry.name])
        return findings

    def _read_settings(self, entry: Entry) -> tuple[EnvSpec, Settings] | None:
        """Note every problem, and keep what is sound, so that the other checks can go on."""
        subject, given = _subject(entry, "settings"), entry.settings
        before, problems, spec = len(self.findings.problems), Problems(), None
        if not isinstance(given, Mapping):
            raise InputError(f"rollgym's settings must be a mapping with at least `env`, not {given!r:.60}")
        others = {name: value for name, value in given.items() if name not in ("env", "options")}
        # A plain mapping may be for any trainer.
        settings = read_settings(others, TRAINERS if entry.trainer == "trl" else [entry.trainer], problems)
        self.findings.problems += (f"{subject}: {problem}" for problem in problems)
        sound: dict[str, Any] = {
            "scorer": None,
            "shape": (),
            "group_shape": (),
            "limits": Limits(),
            "calls": "tags",
        }
        with self.findings.catch(subject):
            sound["scorer"] = make_scorer(settings.scorer)
        with self.findings.catch(subject):
            load_shapes(settings.shape)
            sound["shape"] = settings.shape
        with self.findings.catch(subject):
            list(map(group_function, settings.group_shape))
            sound["group_shape"] = settings.group_shape
        with self.findings.catch(subject):
            named = as_spec(given.get("env"), given.get("options"))
            settle_routes(named, Settings()).map(lambda route: route.spec.options)
            spec = named
            settle_routes(spec, replace(settings, shape=sound["shape"], group_shape=sound["group_shape"]))
            sound |= {"limits": settings.limits, "calls": settings.calls}
        if len(self.findings.problems) == before:
            self.findings.passed.append(subject)
        return None if spec is None else (spec, replace(settings, **sound))

    async def _check_entry(self, entry: Entry, spec: EnvSpec, settings: Settings, reader: Reader) -> None:
        findings, routes = self.findings, settle_routes(spec, settings)
        for route in routes.values:
            patterns = [pattern for pattern, other in routes.patterns.items() if other is route]
            what = Path(route.spec.name).name if route.name is None else f"route {', '.join(patterns)}"
            subject = _subject(entry, what)
            samples = [
                (task, tags)
                for (source, tags), task in reader.samples.items()
                if routes.pick(source) is route
            ]
            if self.files and not samples:
                findings.notes.append(f"{subject}: no row goes there")
            async with self._checking(subject, list(urls_in(route.spec.given))):
                await self._check_route(subject, settings, route, samples)

        if scorer := settings.scorer:
            async with self._checking(_subject(entry, "the scorer"), list(urls_in(scorer.model))):
                with explicit_devices():
                    async with scorer:
                        pass
        if settings.record:
            with findings.catch(_subject(entry, "record")):
                check_folder(Path(settings.record).expanduser(), self._tokenizer)

    @asynccontextmanager
    async def _checking(self, subject: str, urls: list[URL]) -> AsyncIterator[None]:
        findings = self.findings
        for url in filter(is_loopback, urls):
            warning = f"{subject}: {shown(url)} is a loopback address, which other nodes cannot reach"
            if self.nodes > 1:
                findings.problems.append(f"{warning}. Give the address of the node that serves it")
            else:
                findings.notes.append(f"{warning}. That matters only if you train on several")
        before = len(findings.problems)
        with findings.catch(subject):
            try:
                async with asyncio.timeout(self.seconds) as deadline:
                    yield
            except TimeoutError:
                if not deadline.expired():
                    raise
                waiting = f"; it uses {', '.join(map(shown, urls))}" if urls else ""
                raise Unavailable(
                    f"not ready within {self.seconds:g} s, which --seconds sets{waiting}"
                ) from None
        if len(findings.problems) == before:
            findings.passed.append(subject)

    async def _check_route(
        self, subject: str, settings: Settings, route: Route, samples: list[Sample]
    ) -> None:
        async with self._open(settings, route) as (pool, player):
            if advice := await try_retriever(pool):
                self.findings.notes.append(f"{subject}: {advice}")
            if route.has_agent:
                self.findings.notes.append(f"{subject}: its agent needs a model, so it was not started")
                return
            for task, tags in samples:
                with self.findings.catch(f"{subject}: task {task.label}"):
                    if tags:
                        await self._check_tags(pool, route, task, tags)
                    if player:
                        await self._check_prompt(subject, player, task)

    @asynccontextmanager
    async def _open(self, settings: Settings, route: Route) -> AsyncIterator[tuple[Pool[Env], Player | None]]:
        """With a tokenizer, the route is opened as a worker does it, which checks the template too."""
        if self._tokenizer is None:
            with explicit_devices():
                async with route.open() as pool:
                    yield pool, None
            return
        own = replace(
            settings, limits=route.limits, calls=route.calls, scorer=None, record=None, group_shape=()
        )
        player = await Player(route.spec, own, _NoModel(), self._tokenizer).open()
        try:
            yield player.engine.runner.routes.values[0].pool, player
        finally:
            await player.close()

    async def _check_tags(self, pool: Pool[Env], route: Route, task: Task, tags: frozenset[str]) -> None:
        """A model that calls tools as its prompt says, and is not understood, earns nothing in silence."""
        session = Session(pool.new(), task, seed=0, limits=pool.limits)
        prompt = await session.run(session.begin)
        assert prompt is not None
        if route.calls == "tags":
            if tags == {NATIVE_TAG} and f"</{NATIVE_TAG}>" not in prompt.turn.stop:
                raise InputError(
                    f"its prompt asks for calls in <{NATIVE_TAG}>, which `calls: tags` does not read; "
                    "set `calls` to auto or hermes"
                )
        elif NATIVE_TAG not in tags:
            raise InputError(
                f"its prompt asks for calls in <{min(tags)}>, which `calls: {route.calls}` does not read; "
                "set `calls` to tags"
            )
        elif route.calls == "llama" or (route.calls == "auto" and self._template_lacks(NATIVE_TAG)):
            raise InputError(
                f"its prompt asks for calls in <{NATIVE_TAG}>, which is not this model's format; "
                "take that instruction out of the prompt"
            )

    def _template_lacks(self, tag: str) -> bool:
        return self._tokenizer is not None and f"<{tag}>" not in str(self._tokenizer.chat_template)

    async def _check_prompt(self, subject: str, player: Player, task: Task) -> None:
        try:
            episode = await player.engine.run(task)
        except PromptTooLong as error:
            self.findings.notes.append(f"{subject}: a task will be left out: {error}")
            return
        if episode.status == "failed":
            self.findings.problems.append(f"{subject}: task {task.label}: {episode.reason}")


def _subject(entry: Entry, what: str) -> str:
    return what if entry.name is None else f"agent loop {entry.name}, {what}"


def urls_in(settings: Any) -> Iterator[URL]:
    if isinstance(settings, str):
        for text in _URL.findall(settings):
            with suppress(ValueError):
                yield parse_url(text)
    elif isinstance(settings, Mapping | list | tuple):
        for item in settings.values() if isinstance(settings, Mapping) else settings:
            yield from urls_in(item)


async def try_retriever(pool: Pool[Env]) -> str | None:
    """Search once, since opening lets a server pass that answers with errors. Returns any advice."""
    client = pool.resources
    if not isinstance(client, RetrieveClient):
        return None
    await client.search_once()
    if client.identity:
        return None
    return (
        f"{shown(client.url)} is not `rollgym serve`. If it is Search-R1's own server on a GPU, it searches "
        "without a lock, and every worker sends it many queries at once. Serve the same files with "
        "`rollgym serve e5_Flat.index --corpus FILE --model ENCODER`, which batches them"
    )
