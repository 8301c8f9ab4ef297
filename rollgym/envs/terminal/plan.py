"""How a task is played under the user's options: its containers, their network and their variables."""

import os
import re
from dataclasses import dataclass
from typing import Any

from rollgym.envs.terminal.config import EnvironmentTable, NetworkMode
from rollgym.envs.terminal.folder import TEST_SCRIPT, TaskFolder, Unsupported
from rollgym.envs.terminal.options import TerminalOptions
from rollgym.errors import InputError
from rollgym.sandboxes.container import ContainerSpec, check_variables

_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


@dataclass(frozen=True)
class TaskPlan:
    folder: TaskFolder
    options: TerminalOptions
    agent: ContainerSpec
    #: That of a separate verifier. A shared one's differs from the agent's at most in its network.
    verifier: ContainerSpec
    verifier_env: dict[str, str]
    #: Whether the verifier's image already holds /tests.
    tests_in_image: bool

    @classmethod
    def of(cls, folder: TaskFolder, options: TerminalOptions) -> "TaskPlan":
        config = folder.config
        agent = _spec(folder, config.environment, config.agent.network_mode, _image(folder), options)
        table = config.verifier.environment or config.environment
        own_image = _verifier_image(folder) if config.verifier.is_separate else None
        verifier = _spec(folder, table, config.verifier.network_mode, own_image or _image(folder), options)
        if not (own_image or folder.has(TEST_SCRIPT)):
            raise InputError(f"the task {folder.path.name} has no {TEST_SCRIPT}")
        is_local = options.engine in (None, "podman", "docker")
        if agent.network != verifier.network and not (config.verifier.is_separate or is_local):
            raise Unsupported(
                f"the task {folder.path.name} changes its network for the tests, which needs podman or Docker"
            )
        variables = resolved(config.verifier.env, folder, options)
        return cls(folder, options, agent, verifier, variables, bool(own_image))


def user_name(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def resolved(variables: dict[str, str], folder: TaskFolder, options: TerminalOptions) -> dict[str, str]:
    """A task may ask for any of the host's variables, and gets only those that the user has named."""
    values = {}
    for name, value in variables.items():
        if not (asked := _FROM_HOST.fullmatch(value)):
            values[name] = value
        elif asked[1] in options.variables and asked[1] in os.environ:
            values[name] = os.environ[asked[1]]
        elif asked[2] is not None:
            values[name] = asked[2]
        else:
            raise Unsupported(
                f"the task {folder.path.name} asks for this machine's variable {asked[1]}. "
                f"If it may have it, set the variable, and name it with --set variables={asked[1]}"
            )
    check_variables(values)
    return values


def _image(folder: TaskFolder) -> dict[str, Any]:
    if image := folder.config.environment.docker_image:
        return {"image": image}
    if not folder.has("environment/Dockerfile"):
        raise InputError(
            f"the task {folder.path.name} has neither an environment/Dockerfile nor a `docker_image`"
        )
    return {"build": folder.path / "environment"}


def _verifier_image(folder: TaskFolder) -> dict[str, Any] | None:
    table = folder.config.verifier.environment
    if table and table.docker_image:
        return {"image": table.docker_image}
    return {"build": folder.path / "tests"} if folder.has("tests/Dockerfile") else None


def _spec(
    folder: TaskFolder,
    table: EnvironmentTable,
    phase: NetworkMode | None,
    image: dict[str, Any],
    options: TerminalOptions,
) -> ContainerSpec:
    limits: dict[str, Any] = {
        "cpus": options.cpus or table.cpus,
        "memory_mb": options.memory_mb or table.megabytes("memory"),
        "storage_mb": table.megabytes("storage"),
    }
    return ContainerSpec(
        **image,
        **{name: limit for name, limit in limits.items() if limit is not None},
        build_seconds=table.build_timeout_sec,
        workdir=table.workdir,
        env=resolved(table.env, folder, options),
        mounts=options.mounts,
        network=_has_network(phase or table.network, folder, options),
    )


def _has_network(mode: NetworkMode, folder: TaskFolder, options: TerminalOptions) -> bool:
    if mode == "no-network" or options.network == "none":
        return False
    if mode == "allowlist":
        raise Unsupported(
            f"the task {folder.path.name} allows only some hosts, which rollgym cannot enforce; "
            "--set network=none plays it with no network"
        )
    if options.network is None:
        raise InputError(
            f"Harbor would give the task {folder.path.name} the network. With it, a model can fetch the "
            "answer or reach your own services; without it, tests that download something cannot run. "
            "Choose with --set network=task or --set network=none"
        )
    return True
