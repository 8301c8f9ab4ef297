"""A task's container, from its set-up to the verifier that grades it."""

import asyncio
import posixpath
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import dropwhile
from pathlib import PurePosixPath

from rollgym.envs.terminal.config import Artifact, Healthcheck
from rollgym.envs.terminal.plan import TaskPlan, resolved, user_name
from rollgym.envs.terminal.verifier import Baseline, Leavings, Verifier, take_baseline
from rollgym.errors import Refused, Unavailable
from rollgym.sandboxes.archives import File, Files, is_within, pack, plain_path, read_folder, unpack
from rollgym.sandboxes.container import Container, ContainerBroken, ContainerEngine, start_checked

_ALWAYS_CARRIED = Artifact(source="/logs/artifacts")
#: For a task that gives its agent no time limit.
_SOLUTION_SECONDS = 1800.0


class Trial:
    def __init__(
        self, engine: ContainerEngine, plan: TaskPlan, container: Container, baseline: Baseline
    ) -> None:
        self.plan, self.container = plan, container
        self._engine, self._baseline, self._config = engine, baseline, plan.folder.config

    @classmethod
    async def set_up(cls, engine: ContainerEngine, plan: TaskPlan, container: Container) -> "Trial":
        """Make a container that has just started ready for the agent."""
        config, context = plan.folder.config, plan.folder.path / "environment"
        # With a ready-made image, the folder holds files for the working folder.
        if plan.agent.image and context.is_dir() and not plan.folder.has("environment/Dockerfile"):
            files = await asyncio.to_thread(read_folder, context, ".")
            del files["."]
            if failure := await _upload(container, files, "."):
                raise Refused(f"{context} could not be copied into the container: {failure}")
        if config.environment.healthcheck:
            await _until_healthy(container, config.environment.healthcheck)
        user = "root" if config.verifier.is_separate else user_name(config.verifier.user)
        return cls(engine, plan, container, await take_baseline(container, user))

    @classmethod
    @asynccontextmanager
    async def untouched(cls, engine: ContainerEngine, plan: TaskPlan) -> AsyncIterator["Trial"]:
        """In a container of its own, which takes the room of the episode that asks for it."""
        container = await start_checked(engine, plan.agent)
        try:
            yield await cls.set_up(engine, plan, container)
        finally:
            await container.stop()

    async def solve(self) -> str:
        """Run the task's solution as the agent's user, and return the end of its output."""
        folder, agent = self.plan.folder, self._config.agent
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | resolved(
            self._config.solution.env, folder, self.plan.options
        )
        await _upload(self.container, await asyncio.to_thread(folder.files, "solution"), "/")
        exports = shlex.join(["export", *(f"{name}={value}" for name, value in variables.items())])
        log = "/logs/agent/oracle.txt"
        script = f"{exports}; /solution/solve.sh < /dev/null &> {log}; tail -c 2000 {log}"
        seconds = agent.timeout_sec or _SOLUTION_SECONDS
        done = await self.container.run(
            "exec bash -s", user=user_name(agent.user), stdin=script, seconds=seconds
        )
        return f"it took over {seconds:g} s" if done.status is None else done.text

    @asynccontextmanager
    async def verifier(
        self, shell_pids: Sequence[int] = (), in_place: Callable[[], Awaitable[bool]] | None = None
    ) -> AsyncIterator[Verifier]:
        """End the agent's part. The arguments are those of `Leavings`."""
        plan, config = self.plan, self._config.verifier
        for hook in config.collect:
            await self.container.run(hook.command, user=user_name(hook.user), seconds=hook.timeout_sec)
        tests = {} if plan.tests_in_image else await asyncio.to_thread(plan.folder.files, "tests")
        async with AsyncExitStack() as stack:
            if not config.is_separate:
                yield Verifier(
                    self.container, self._baseline, plan, tests, stack, Leavings(shell_pids, in_place)
                )
                return
            artifacts = await self._artifacts()
            await self.container.stop()
            container = await start_checked(self._engine, plan.verifier)
            stack.push_async_callback(container.stop)
            baseline = await take_baseline(container, user_name(config.user))
            if failure := await _upload(container, artifacts, "/", replacing=self._roots(artifacts)):
                raise ContainerBroken(f"the artifacts could not be given to the verifier: {failure}")
            if not baseline.is_root:
                await container.run(self._open_folders(artifacts), user="root")
            verifier = Verifier(container, baseline, plan, tests, stack, None)
            verifier.remarks += self._not_carried(artifacts)
            yield verifier

    @property
    def _carried(self) -> list[Artifact]:
        declared = self._config.declared_artifacts
        is_declared = any(plain_path(each.source) == plain_path(_ALWAYS_CARRIED.source) for each in declared)
        return declared if is_declared else [_ALWAYS_CARRIED, *declared]

    def _roots(self, artifacts: Files) -> list[str]:
        return [root for each in self._carried if (root := plain_path(each.source)) in artifacts]

    def _not_carried(self, artifacts: Files) -> list[str]:
        declared = [each.source for each in self._config.declared_artifacts]
        if not declared:
            return ["the separate verifier got only /logs/artifacts, since task.toml lists no `artifacts`"]
        return [
            f"the artifact {path} was not there" for path in declared if plain_path(path) not in artifacts
        ]

    def _open_folders(self, artifacts: Files) -> str:
        """A command that lets any user write beside the artifacts, as Harbor does."""
        folders = (
            root if artifacts[root].content is None else posixpath.dirname(root)
            for root in self._roots(artifacts)
        )
        return shlex.join(["chmod", "a+rwx", *(f"/{folder}" for folder in folders if folder)])

    async def _artifacts(self) -> Files:
        found: dict[str, File] = {}
        for artifact in self._carried:
            root = plain_path(artifact.source)
            excluded = [f"--exclude={pattern}" for pattern in artifact.exclude]
            tar = shlex.join(["tar", "-cf", "-", *excluded, "-C", "/", f"./{root}"])
            done = await self.container.run(f"{tar} 2>/dev/null", user="root")
            found |= await asyncio.to_thread(confined, await asyncio.to_thread(unpack, done.output), root)
        return found


def confined(files: Files, root: str) -> Files:
    """The files under `root`, without links that could lead out of it, as to the tests' expected output.

    The agent may have replaced tar, so nothing in the archive is taken on trust.
    """
    links = {name for name, file in files.items() if file.link is not None}

    def is_below_a_link(name: str) -> bool:
        return any(str(parent) in links for parent in PurePosixPath(name).parents)

    def stays_inside(name: str, link: str) -> bool:
        # After a name, which may be another link, there is no telling where ".." leads.
        climbs_late = ".." in dropwhile(lambda part: part == "..", link.split("/"))
        return not climbs_late and is_within(plain_path(posixpath.join(posixpath.dirname(name), link)), root)

    return {
        name: file
        for name, file in files.items()
        if is_within(name, root)
        and not is_below_a_link(name)
        and (file.link is None or stays_inside(name, file.link))
    }


async def _upload(
    container: Container, files: Files, folder: str, replacing: Sequence[str] = ()
) -> str | None:
    """What went wrong, if anything. `replacing` are paths in `folder` to remove first."""
    if not files:
        return None
    remove = shlex.join(["rm", "-rf", "--", *replacing])
    archive = await asyncio.to_thread(pack, files)
    done = await container.run(f"cd {folder} && {remove} 2>/dev/null; tar -xpf -", user="root", stdin=archive)
    return None if done.status == 0 else done.text[-300:] or "it took too long"


async def _until_healthy(container: Container, check: Healthcheck) -> None:
    starting_until, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        is_starting = time.monotonic() < starting_until
        if (await container.run(check.command, seconds=check.timeout_sec)).status == 0:
            return
        failures += not is_starting
        if failures and failures >= check.retries:
            raise Unavailable(f"the task's health check failed {failures} times: {check.command:.200}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)
