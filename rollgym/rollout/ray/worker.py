"""What runs in a Ray actor: a copy of the engine, with the user's files that it needs."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.concurrency.holding import Holder
from rollgym.core.settings import SHAPE_SETTINGS
from rollgym.core.task import Task
from rollgym.envs.spec import EnvSpec, MixSpec
from rollgym.errors import InputError, first_line
from rollgym.plugins import load, target_of, users_files
from rollgym.rollout.engine import Engine
from rollgym.rollout.trajectory import Trajectory

T = TypeVar("T")


class PackedEngine(NamedTuple):
    """An engine's policy, environment and settings, which stay pickled until their files are in place."""

    engine: bytes
    #: By absolute path on the sender's machine.
    files: dict[str, bytes]
    folder: str
    #: The `file.py:Class` of a user's policy, and the name of its module in the pickle.
    policy: tuple[str, str] | None = None

    @classmethod
    def of(cls, engine: Engine) -> "PackedEngine":
        from ray import cloudpickle

        if engine.is_open:
            raise InputError("give RayEngine an engine that is not open; each worker opens its own")
        policy = target_of(type(engine.policy))
        routes = [part for route in engine.spec.routes.values for part in (route.spec.target, route.calls)]
        # These name their files by absolute paths.
        scorer = engine.scoring and engine.scoring.scorer
        settings = structs.replace(engine.settings, scorer=scorer)
        shapes = [
            one for route in engine.routes.values for name in SHAPE_SETTINGS for one in getattr(route, name)
        ]
        targets = (policy, *routes, *shapes, settings.calls, scorer and scorer.model)
        names = filter(None, map(_file_target, targets))
        files = {
            str(path): path.read_bytes()
            for name in names
            for path in users_files([load(name, "name")], Path(name.rpartition(":")[0]))
        }
        try:
            source = (policy, type(engine.policy).__module__) if policy else None
            return cls(
                cloudpickle.dumps((engine.policy, engine.spec, settings, engine.inherited_template_args)),
                files,
                str(Path.cwd()),
                source,
            )
        except (TypeError, AttributeError, ValueError) as error:
            raise InputError(f"the engine cannot be sent to a worker: {first_line(error)}") from None

    def unpack(self, root: Path) -> Engine:
        from ray import cloudpickle

        with suppress(OSError):
            os.chdir(self.folder)  # so that relative paths hold on a shared file system
        for name, content in self.files.items():
            (path := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if self.policy:
            place, module = self.policy
            sys.modules[module] = sys.modules[load(f"{root}{place}", "policy").__module__]
        policy, spec, settings, inherited = cloudpickle.loads(self.engine)
        if settings.scorer:
            settings.scorer.model = _moved(settings.scorer.model, root)
        shapes = _moved_shapes(structs.asdict(settings), root)
        settings = structs.replace(settings, calls=_moved(settings.calls, root), **shapes)
        engine = Engine.of(policy, _moved_spec(spec, root), settings)
        engine.inherited_template_args = inherited
        return engine


def _file_target(target: object) -> str | None:
    is_file = isinstance(target, str) and target.rpartition(":")[0].endswith(".py")
    return str(target) if is_file else None


def _moved(target: T, root: Path) -> T | str:
    return f"{root}{target}" if _file_target(target) else target


def _moved_shapes(settings: Mapping[str, Any], root: Path) -> dict[str, Any]:
    given = [name for name in SHAPE_SETTINGS if settings.get(name)]
    return {name: tuple(_moved(shape, root) for shape in settings[name]) for name in given}


def _moved_spec(spec: EnvSpec, root: Path) -> EnvSpec:
    if not isinstance(spec, MixSpec):
        return replace(spec, target=_moved(spec.target, root))
    routes = {
        pattern: route
        | {"env": _moved(route["env"], root), "calls": _moved(route.get("calls"), root)}
        | _moved_shapes(route, root)
        for pattern, route in spec.given["routes"].items()
    }
    return replace(spec, given={"routes": routes})


class Worker:
    def __init__(self, packed: PackedEngine, workers: int = 1) -> None:
        self._packed, self._workers, self._stack = packed, workers, AsyncExitStack()
        self._opening: asyncio.Task[Engine] | None = None

    async def open(self) -> None:
        await self._engine()

    async def inspect(self, question: Callable[[Engine], T]) -> T:
        return question(await self._engine())

    async def play(
        self, task: Task, samples: list[int], group_seed: int, earlier: list[Trajectory]
    ) -> list[Trajectory]:
        runner = (await self._engine()).runner
        group = runner.open_group(task, len(samples), earlier)

        async def one(sample: int) -> list[Trajectory]:
            async with self._slots:
                return await runner.member(runner.plan(task, sample, group_seed=group_seed), group)

        played = await gather_or_cancel(runner.spawn(one(sample)) for sample in samples)
        return [episode for episodes in played for episode in episodes]

    async def close(self) -> None:
        await self._stack.aclose()

    async def _engine(self) -> Engine:
        """Opened on first use, which also serves after Ray has restarted the actor."""
        self._opening = self._opening or asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> Engine:
        root = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rollgym-worker-")))
        engine = self._packed.unpack(root)
        engine.clients = self._workers
        self._slots = asyncio.Semaphore(engine.concurrency)
        holder = Holder(engine)  # each call to an actor is a task of its own
        await holder.open()
        self._stack.push_async_callback(holder.close)
        return engine
