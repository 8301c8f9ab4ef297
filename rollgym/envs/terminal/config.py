"""task.toml, as Harbor 0.25 defines it. A key that is not here is refused."""

import re
import tomllib
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from rollgym.core.options import suggestion
from rollgym.errors import InputError

NetworkMode = Literal["public", "no-network", "allowlist"]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Pause = Annotated[float, Meta(ge=0, le=1e9)]
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMG])", re.IGNORECASE)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


class Table(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class NetworkKeys(Table, frozen=True, kw_only=True):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[str] | None = None


class Healthcheck(Table, frozen=True, kw_only=True):
    command: str
    interval_sec: Pause = 5.0
    timeout_sec: Seconds = 30.0
    start_period_sec: Pause = 0.0
    start_interval_sec: Pause = 5.0
    retries: int = 3


class EnvironmentTable(NetworkKeys, frozen=True, kw_only=True):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600.0
    workdir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Healthcheck | None = None
    skills_dir: str | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    # Older keys.
    allow_internet: bool | None = None
    memory: str | None = None
    storage: str | None = None
    # What cannot be honoured.
    os: str = "linux"
    gpus: int | None = None
    gpu_types: list[str] | None = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = []

    @property
    def network(self) -> NetworkMode:
        return self.network_mode or ("no-network" if self.allow_internet is False else "public")

    def megabytes(self, name: Literal["memory", "storage"]) -> int | None:
        stated: int | None = getattr(self, f"{name}_mb")
        if (size := getattr(self, name)) is None:
            return stated
        if not (found := _SIZE.fullmatch(size.strip())):
            raise InputError(f"`{name}` is a size such as 512M or 2G, not {size!r:.40}")
        megabytes = int(float(found[1]) * _MEGABYTES[found[2].upper()])
        if stated not in (None, megabytes):
            raise InputError(f"`{name}` and `{name}_mb` disagree")
        return megabytes


class AgentTable(NetworkKeys, frozen=True, kw_only=True):
    timeout_sec: Seconds | None = None
    user: str | int | None = None


class Collect(Table, frozen=True, kw_only=True):
    command: str
    service: str = "main"
    timeout_sec: Seconds = 60.0
    user: str | int | None = None


class VerifierTable(NetworkKeys, frozen=True, kw_only=True):
    timeout_sec: Seconds = 600.0
    user: str | int | None = None
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[Collect] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class SolutionTable(Table, frozen=True, kw_only=True):
    env: dict[str, str] = {}


class Artifact(Table, frozen=True, kw_only=True):
    source: str
    #: Where Harbor would store it. It has no bearing on the grade.
    destination: str | None = None
    exclude: list[str] = []
    service: str | None = None


class TaskConfig(Table, frozen=True, kw_only=True):
    environment: EnvironmentTable = EnvironmentTable()
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: SolutionTable = SolutionTable()
    artifacts: list[str | Artifact] = []
    steps: list[Any] = []
    multi_step_reward_strategy: str | None = None
    # These only describe the task.
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: Any = None
    metadata: Any = None

    @property
    def declared_artifacts(self) -> list[Artifact]:
        return [Artifact(source=each) if isinstance(each, str) else each for each in self.artifacts]

    def unsupported(self) -> list[str]:
        """What the task needs that rollgym cannot give it."""
        tables = [table for table in (self.environment, self.verifier.environment) if table]
        services = [each.service for each in self.declared_artifacts]
        services += [each.service for each in self.verifier.collect]
        needs = {
            "several steps": self.steps,
            "a GPU": any(table.gpus or table.gpu_types for table in tables),
            "a TPU": any(table.tpu for table in tables),
            "MCP servers": any(table.mcp_servers for table in tables),
            "a system other than Linux": any(table.os.lower() != "linux" for table in tables),
            "several services": set(services) - {None, "main"},
        }
        return [name for name, needed in needs.items() if needed]


def parse_config(text: str) -> TaskConfig:
    try:
        config = msgspec.convert(tomllib.loads(text), TaskConfig, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"task.toml: {str(error).replace('`$.', '`')}.{_hint(str(error))}") from None
    if config.verifier.environment_mode == "shared" and config.verifier.environment:
        raise InputError("task.toml: a shared verifier cannot have a [verifier.environment]")
    for table in (config.environment, config.agent, config.verifier, config.verifier.environment):
        if table and table.allowed_hosts and table.network_mode != "allowlist":
            raise InputError('task.toml: `allowed_hosts` needs network_mode = "allowlist"')
    for artifact in config.declared_artifacts:
        parts = artifact.source.split("/")
        if config.verifier.is_separate and (parts[0] or ".." in parts or not any(parts)):
            raise InputError(f"task.toml: an artifact is a whole path below /, not {artifact.source!r:.80}")
    return config


def _hint(complaint: str) -> str:
    if "enum" in complaint and "network_mode" in complaint:
        return f" It is one of {', '.join(get_args(NetworkMode))}."
    if not (unknown := re.search(r"unknown field `(.*?)`", complaint)):
        return ""
    if unknown[1] == "artifacts":
        return " It belongs at the top, before any table."
    tables = (TaskConfig, EnvironmentTable, AgentTable, VerifierTable, Healthcheck, Collect, Artifact)
    return suggestion(unknown[1], {key for table in tables for key in table.__struct_fields__} - {unknown[1]})
