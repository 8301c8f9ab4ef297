"""Harbor's providers, such as Daytona, Modal, E2B and Apptainer, as engines."""

import asyncio
import base64
import logging
import os
import shlex
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from rollgym.core.options import suggestion
from rollgym.core.seeds import short_digest
from rollgym.errors import InputError, Refused, RollgymError, Unavailable, first_line
from rollgym.sandboxes.archives import folder_digest
from rollgym.sandboxes.container import MOST_BYTES, Container, ContainerEngine, ContainerLost, ContainerSpec

log = logging.getLogger(__name__)

#: Input up to this size goes in the command itself, which saves an upload.
_INLINE_BYTES = 32_000


class Provider(NamedTuple):
    name: str
    make: Callable[..., Any]
    #: Checks its packages and keys.
    preflight: Callable[[], None]

    @classmethod
    def named(cls, name: str) -> "Provider":
        names = [kind.value for kind in EnvironmentType]
        name = "singularity" if name == "apptainer" else name
        if name not in names:
            raise InputError(f"no engine {name!r}.{suggestion(name, names)} Harbor's are {', '.join(names)}")
        kind = EnvironmentType(name)
        return cls(
            name,
            partial(EnvironmentFactory.create_environment, kind),
            partial(EnvironmentFactory.run_preflight, kind),
        )

    @classmethod
    def of(cls, kind: Any) -> "Provider":
        """From a subclass of Harbor's `BaseEnvironment`."""
        return cls(kind.__name__, kind, kind.preflight)


class HarborEngine(ContainerEngine):
    """`options` are further keywords for the provider."""

    def __init__(self, provider: Provider, options: Mapping[str, Any], max_containers: int | None) -> None:
        self._provider, self._options = provider, options
        self._room = asyncio.Semaphore(max_containers) if max_containers else nullcontext()

    async def open(self) -> None:
        try:
            await asyncio.to_thread(self._provider.preflight)
        except (Exception, SystemExit) as error:  # it exits where a key is missing
            raise InputError(f"{self._provider.name} does not work here: {error}") from None

    @asynccontextmanager
    async def room_for(self, spec: ContainerSpec) -> AsyncIterator[None]:
        async with self._room:
            yield

    async def start(self, spec: ContainerSpec) -> Container:
        if spec.mounts:
            raise Refused("a Harbor provider cannot mount this machine's files")
        scratch = TemporaryDirectory(prefix="rollgym-harbor-")
        try:
            environment = await asyncio.to_thread(self._environment, spec, Path(scratch.name))
        except Exception as error:
            scratch.cleanup()
            raise Refused(f"{self._provider.name} refuses this container: {first_line(error)}") from None
        container = HarborContainer(environment, spec, scratch)
        try:
            with _failing_as(Unavailable, "could not start a container"):
                await asyncio.wait_for(environment.start(force_build=False), spec.build_seconds)
        except BaseException:
            await container.stop()
            raise
        return container

    def _environment(self, spec: ContainerSpec, scratch: Path) -> Any:
        paths = TrialPaths(trial_dir=scratch / "trial")
        paths.mkdir()
        folder = Path(spec.build).absolute() if spec.build else scratch / "empty"
        folder.mkdir(exist_ok=True)
        config = EnvironmentConfig(
            docker_image=spec.image,
            build_timeout_sec=spec.build_seconds,
            cpus=spec.cpus,
            memory_mb=spec.memory_mb,
            storage_mb=spec.storage_mb,
            network_mode="public" if spec.network else "no-network",
            # Harbor would fill these from the host. Each command gets them as they are.
            env={name: value for name, value in spec.env.items() if not value.startswith("${")},
        )
        return self._provider.make(
            environment_dir=folder,
            # Some providers keep their images under this name.
            environment_name=f"rollgym-{short_digest(f'{spec.image} {folder_digest(folder)}'.encode())}",
            session_id=f"rollgym-{os.urandom(8).hex()}",
            trial_paths=paths,
            task_env_config=config,
            network_policy=config.resolve_baseline(),
            auto_mounts=[],
            **self._options,
        )


class HarborContainer(Container):
    """A provider's `exec` takes no input and returns text, so both go through base64."""

    def __init__(self, environment: Any, spec: ContainerSpec, scratch: TemporaryDirectory[str]) -> None:
        self._environment, self._spec, self._scratch = environment, spec, scratch

    async def execute(self, command: str, user: str | None, stdin: bytes) -> tuple[int, bytes]:
        mark = os.urandom(8).hex()
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in self._spec.env.items())
        with _failing_as(ContainerLost, "lost the container"):
            if len(stdin) <= _INLINE_BYTES:
                feed = f"printf %s '{base64.b64encode(stdin).decode()}' | base64 -d"
            else:
                await self._upload(stdin, f"/tmp/.{mark}")
                feed = f"{{ cat /tmp/.{mark}; rm -f /tmp/.{mark} 2>/dev/null; }}"
            run = f"bash -c {shlex.quote(exports + self._spec.in_workdir(command))}"
            script = f'{feed} | {run} 2>&1 | head -c {MOST_BYTES} | base64; echo "{mark} ${{PIPESTATUS[1]}}"'
            done = await self._environment.exec(command=f"bash -c {shlex.quote(script)}", user=user)
            output, ended, status = (done.stdout or "").rpartition(mark)
            if not ended:
                raise RuntimeError(done.stderr or done.stdout or f"exit status {done.return_code}")
            return int(status.split()[0]), base64.b64decode(output)

    async def stop(self) -> None:
        try:
            await self._environment.stop(delete=True)
        except Exception as error:
            log.warning("%s did not stop: %s", self._environment.session_id, first_line(error))
        finally:
            self._scratch.cleanup()

    async def _upload(self, data: bytes, target: str) -> None:
        source = Path(self._scratch.name, Path(target).name)
        await asyncio.to_thread(source.write_bytes, data)
        source.chmod(0o644)
        await self._environment.upload_file(source, target)
        source.unlink()


@contextmanager
def _failing_as(fault: type[RollgymError], what: str) -> Iterator[None]:
    """Each provider has its own exceptions."""
    try:
        yield
    except Exception as error:
        raise fault(f"the Harbor provider {what}: {first_line(error)}") from None
