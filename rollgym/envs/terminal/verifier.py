"""Runs a task's tests in a container, out of the reach of what the agent left running.

In the agent's own container, the tests run once its processes are killed. But a task may ask for a server.
So if the agent left any process, they run in a clone, which reaches those processes and not the reverse.
"""

import asyncio
import math
import os
import re
import shlex
import statistics
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from importlib.resources import files as resources
from typing import NamedTuple

import msgspec

from rollgym.envs.terminal.folder import runnable, script_in
from rollgym.envs.terminal.plan import TaskPlan, user_name
from rollgym.errors import Refused
from rollgym.sandboxes.archives import Files, pack, unpack
from rollgym.sandboxes.container import Container, ContainerBroken

_SCRIPT = (resources(__package__) / "verifier.sh").read_text()
#: How much longer than the tests the script around them may take.
_GRACE_SECONDS = 60.0

RIGGED = "something other than the task's tests sets the reward"

Reports = dict[str, str]


class Baseline(NamedTuple):
    """A container as it was before any agent ran in it."""

    #: Whether the tests run as root.
    is_root: bool
    #: The task's own processes.
    services: str
    #: What the image has in /tests.
    tests: Files


class VerifierRun(NamedTuple):
    #: By name. Empty if the tests gave none, and `failure` then says why.
    rewards: dict[str, float]
    value: float
    output: str
    failure: str | None = None
    hung: bool = False
    #: What a task's author should know of how they were run.
    remarks: tuple[str, ...] = ()

    @classmethod
    def failed(cls, failure: str, output: str = "", *, hung: bool = False) -> "VerifierRun":
        return cls({}, 0.0, output, failure, hung)


async def take_baseline(container: Container, user: str | None) -> Baseline:
    """Also makes the folders under /logs. `user` is the verifier's."""
    try:
        reports = await _call(container, "_survey", user)
        is_root = reports.get("uid") == "0"
        if "uid" in reports and not is_root:
            reports = await _call(container, "_survey", "root")
        if "services" not in reports:
            raise Refused("the task's image needs bash and tar")
        tests: Files = {}
        if "tests" in reports:
            archive = await container.run("tar -cf - -C / tests/ 2>/dev/null", user="root")
            tests = await asyncio.to_thread(unpack, archive.output)
    except ContainerBroken as error:
        raise Refused(f"the task's container does not work: {error}") from None
    return Baseline(is_root, reports["services"], tests)


class Leavings(NamedTuple):
    """How to treat what an agent has left running in the container."""

    #: Those of its idle shell, which is no reason for a clone.
    shell_pids: Sequence[int]
    #: Whether the tests must run beside any other process, with no clone.
    in_place: Callable[[], Awaitable[bool]] | None


class Verifier:
    """`leavings` is None in a container that no agent has used. A clone is left on `stack`."""

    def __init__(
        self,
        container: Container,
        baseline: Baseline,
        plan: TaskPlan,
        tests: Files,
        stack: AsyncExitStack,
        leavings: Leavings | None,
    ) -> None:
        self._container, self._baseline, self._plan, self._stack = container, baseline, plan, stack
        self._leavings = leavings
        self._config = plan.folder.config.verifier
        in_image = {name: runnable(name, file) for name, file in baseline.tests.items()}
        self.tests: Files = {**in_image, **tests}
        self.script = script_in(self.tests)
        #: Whether a process that the agent may control runs in the same container.
        self.is_beside_processes = bool(leavings and baseline.services)
        self.remarks: list[str] = []

    async def run(self, changed: Files | None = None) -> VerifierRun:
        """Run the tests, with some of their files `changed`."""
        archive = await asyncio.to_thread(pack, {**self.tests, **(changed or {})})
        leavings, self._leavings = self._leavings, None
        try:
            if leavings is None:
                return self._outcome(await self._test(archive))
            return self._outcome(await self._test_after_agent(archive, leavings))
        except ContainerBroken as error:
            return VerifierRun.failed(str(error))

    async def require_container(self) -> None:
        """Raise `Unavailable` if the container was ended from outside, which its engine may see only late."""
        with suppress(ContainerBroken):
            await self._container.run(":", user="root", seconds=_GRACE_SECONDS)

    async def _test_after_agent(self, archive: bytes, leavings: Leavings) -> Reports:
        settle = shlex.join(["_settle", self._baseline.services, " ".join(map(str, leavings.shell_pids))])
        if self._plan.verifier.network == self._plan.agent.network:
            with suppress(ContainerBroken):  # as when the cap on processes is reached
                if "prepared" in (reports := await self._test(archive, f"{settle} spare")):
                    return reports
            if leavings.in_place and await leavings.in_place():
                self.is_beside_processes = True
                return await self._test(archive)
        # Only root's processes can be closed to the agent's.
        sees_processes = self._baseline.is_root
        clone = await self._container.clone(
            network=self._plan.verifier.network, sees_processes=sees_processes
        )
        if clone is None:
            self.remarks.append("the agent's processes were killed first, since no clone could be made")
            return await self._test(archive, settle)
        self._stack.push_async_callback(clone.stop)
        self.remarks.append("the tests ran in a clone, on a copy of the files")
        self._container, self.is_beside_processes = clone, False
        return await self._test(archive, "_adopt" if sees_processes else ":")

    async def _test(self, archive: bytes, first: str = ":") -> Reports:
        seconds, user = self._config.timeout_sec, user_name(self._config.user)
        exports = [
            shlex.join(["export", f"{name}={value}"]) for name, value in self._plan.verifier_env.items()
        ]
        prepare, test = f"{first} && _prepare", " && ".join([*exports, f"_test {seconds:.3f}"])
        if self._baseline.is_root:
            return await _call(self._container, f"{prepare} && {test}", user, archive, seconds)
        reports = await _call(self._container, prepare, "root", archive)
        if "prepared" in reports:
            reports |= await _call(self._container, test, user, seconds=seconds)
        return reports

    def _outcome(self, reports: Reports) -> VerifierRun:
        output = reports.get("output", "")
        if "hung" in reports:
            return VerifierRun.failed(
                f"the tests took over {self._config.timeout_sec:g} s", output, hung=True
            )
        if "planted" in reports:
            return VerifierRun.failed(RIGGED)
        if "status" not in reports:
            return VerifierRun.failed("the tests could not be run", output or reports.get("complaint", ""))
        try:
            rewards = self._rewards(reports)
            value = _value(rewards, self._plan.options.reward)
        except ValueError as error:
            return VerifierRun.failed(str(error), output)
        if value > 0 and "killed" in reports:
            return VerifierRun.failed("test.sh was killed before its end", output)
        return VerifierRun(rewards, value, output)

    def _rewards(self, reports: Reports) -> dict[str, float]:
        """reward.json wins, unless the tests know only reward.txt: then the code under test wrote it."""
        may_be_json = self._mention(b"reward.json") or not self._mention(b"reward.txt")
        name = "reward.json" if may_be_json and "reward.json" in reports else "reward.txt"
        if name not in reports:
            raise ValueError("the tests wrote no reward")
        try:
            if name == "reward.txt":
                rewards = {"reward": float(reports[name])}
            else:
                named = msgspec.json.decode(reports[name], type=dict[str, float | bool])
                rewards = {key: float(value) for key, value in named.items()}
        except (ValueError, msgspec.DecodeError):
            rewards = {}
        if not rewards or not all(map(math.isfinite, rewards.values())):
            raise ValueError(f"the tests wrote {reports[name]!r:.80} to {name}, which is no reward")
        return rewards

    def _mention(self, text: bytes) -> bool:
        return any(text in (file.content or b"") for file in self.tests.values())


def _value(rewards: dict[str, float], chosen: str | None) -> float:
    if chosen and chosen not in rewards:
        raise ValueError(f"the tests gave no reward named {chosen!r}, only {', '.join(rewards):.200}")
    return rewards.get(chosen or "reward", statistics.mean(rewards.values()))


async def _call(
    container: Container, call: str, user: str | None, archive: bytes = b"", seconds: float = 0.0
) -> Reports:
    """The script goes in as input, where no test that lists processes will find its words."""
    mark = os.urandom(8).hex()
    script = f"{_SCRIPT}\n_mark={mark}; {call}; exit 0\n".encode()
    done = await container.run(
        "exec bash -s", user=user, stdin=script + archive, seconds=seconds + _GRACE_SECONDS
    )
    if done.status is None:
        return {"hung": "yes"}
    reports = dict(re.findall(f"{mark} ([^\0]*)\0([^\0]*)\0", done.text))
    return {"complaint": re.sub(f"{mark} [^\0]*\0[^\0]*\0", "", done.text)[-2000:], **reports}
