"""run.json: everything that decides a run's results, and no secret."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rollgym.core.routing import OTHERS
from rollgym.core.secrets.hiding import without_secrets
from rollgym.core.task import Task
from rollgym.data.bounds import is_too_deep
from rollgym.data.paths import atomic_write
from rollgym.errors import InputError
from rollgym.rollout.trajectory import FORMAT
from rollgym.rollout.upgrade import upgrade_description

RUN_FILE = "run.json"
LARGEST = 2**63 - 1
# Far more than settings need, and few enough to copy and compare without running out of stack.
_DEEPEST = 64
# The settings that a user may fill with anything.
_FREE_FORM = ("options", "template_args", "model", "scorer")
Count = Annotated[int, Meta(ge=0, le=LARGEST)]
T = TypeVar("T")
#: A hash of each task.
Digests = NDArray[np.uint64]


@dataclass(frozen=True)
class TaskSet:
    """Identifies a run's tasks, so that a resume can tell more tasks from other tasks."""

    tasks: Iterable[Task]
    count: int
    #: Of all the tasks, in their order.
    fingerprint: str
    digests: Digests

    def extends(self, count: int, fingerprint: str, known: Digests | None) -> bool:
        """Whether these are an earlier set's tasks, unchanged, and some more."""
        if self.count <= count:
            return False
        if known is not None and len(known) == count and np.isin(known, self.digests).all():
            return True
        # Without the digests, a run can grow only at its end.
        return survey(islice(self.tasks, count)).fingerprint == fingerprint


def survey(tasks: Iterable[Task]) -> TaskSet:
    """Read every task once, which also finds a bad row before any episode runs."""
    whole, digests = hashlib.sha256(), array("Q")
    for task in tasks:
        content = json.dumps(as_json(task)).encode()
        whole.update(content)
        digests.append(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()))
    return TaskSet(tasks, len(digests), whole.hexdigest()[:16], np.array(digests, np.uint64))


def as_json(value: Any) -> Any:
    """The value as it would be read back from a JSON file, with its keys in a fixed order."""
    plain = msgspec.to_builtins(value, enc_hook=repr, str_keys=True, order="deterministic")
    return json.loads(json.dumps(plain))


class RouteOrigin(Struct):
    env: str | None = None
    #: The setting `calls`, unless it was a function.
    calls: str | None = None
    #: The shapes and the group shapes, unless one was a function.
    shape: list[str] = []
    group_shape: list[str] = []


class Origin(RouteOrigin, kw_only=True):
    """Where the environment and the tasks came from, as far as that is known."""

    #: Paths, and addresses on the Hub. Empty for tasks that were generated or given in memory.
    task_files: list[str] = []
    #: For each `OWNER/NAME@REVISION` among those addresses, the commit that it was read at.
    task_commits: dict[str, Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")]] = {}
    columns: dict[str, str] = {}
    skip_blank_answers: bool = False
    #: For each pattern of a mix.
    routes: dict[str, RouteOrigin] = {}
    #: The working directory, from which the options' relative paths start.
    directory: str | None = None


class StoredRoute(Struct):
    env: str = ""
    #: None for a plain environment.
    name: str | None = None
    options: dict[str, Any] = {}
    # Not `Limits`, since a program may have given 1e3 for a count.
    limits: dict[str, float | str | None] = {}
    calls: str = "tags"
    #: The names of a route's own shapes. None where it has those of the whole.
    own_shape: list[str] | None = None
    own_group_shape: list[str] | None = None


class StoredSettings(StoredRoute):
    """The stored settings that readers rely on."""

    model: str = ""
    #: Both are None in a training record, which has no plan.
    n: Annotated[int, Meta(ge=1, le=LARGEST)] | None = None
    task_count: Count | None = None
    seed: int | None = None
    template_args: dict[str, Any] = {}
    shape: list[str] = []
    group_shape: list[str] = []
    routes: dict[str, StoredRoute] = {}
    #: Whether a chat API played the run, so that it holds text and no token ids.
    chat_api: bool = False


class DescribedRoute(NamedTuple):
    settings: StoredRoute
    #: Those that were not left at their defaults.
    options: dict[str, Any]
    origin: RouteOrigin


class Description(Struct, kw_only=True, omit_defaults=True):
    format: int
    #: The settings that decide results, as JSON data. A resume compares these.
    settings: dict[str, Any]
    #: Digests and other identities of what the run depends on. A resume compares these too.
    fingerprints: dict[str, Any] = {}
    #: For each setting that holds a key, enough of a digest to tell the user when it has changed.
    keys: dict[str, str] = {}
    #: The names of the options that were left at their defaults, for the whole or for each route of a mix.
    default_options: list[str] = []
    routes_default_options: dict[str, list[str]] = {}
    #: Without a seed, this is what lets a resume give a group's missing samples the same problem.
    group_seed: int
    tokenizer: str | None = None
    #: What the sampler ran in. It is no setting, so that a run may go on in another precision.
    precision: str | None = None
    versions: dict[str, Any] = {}
    origin: Origin = msgspec.field(default_factory=Origin)
    #: The changes that resumes made.
    history: list[Any] = []
    #: In a training record, those of other launches, where they differ.
    other_settings: "list[Description]" = []
    regraded_from: str | None = None
    #: Why the run cannot go on with its code as it is.
    resume_barred: str | None = None

    def __post_init__(self) -> None:
        self.known  # noqa: B018  (so that a damaged file is refused as it is read)
        self.shown_settings  # noqa: B018  (so that its secrets are known before its episodes are shown)

    @property
    def shown_settings(self) -> dict[str, Any]:
        """The settings, without any secret that was not recognised when they were stored."""

        def shown(own: dict[str, Any]) -> dict[str, Any]:
            return own | dict(without_secrets({name: own[name] for name in _FREE_FORM if name in own}))

        routes = {pattern: shown(route) for pattern, route in self.settings.get("routes", {}).items()}
        return shown(self.settings) | ({"routes": routes} if routes else {})

    @property
    def known(self) -> StoredSettings:
        return msgspec.convert(self.settings, StoredSettings)

    @property
    def routes(self) -> dict[str, DescribedRoute]:
        """By pattern. A plain environment is a single route."""

        def route(stored: StoredRoute, defaults: Sequence[str], origin: RouteOrigin) -> DescribedRoute:
            given = {name: value for name, value in stored.options.items() if name not in defaults}
            return DescribedRoute(stored, given, origin)

        known = self.known
        return {
            key: route(
                stored, self.routes_default_options.get(key, ()), self.origin.routes.get(key, RouteOrigin())
            )
            for key, stored in known.routes.items()
        } or {OTHERS: route(known, self.default_options, self.origin)}

    def to_json(self) -> dict[str, Any]:
        """The content of run.json. Its documented fields are there even if they are empty."""
        always = ("fingerprints", "default_options", "tokenizer", "precision")
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored | {name: getattr(self, name) for name in always}


def read_description(folder: Path) -> Description:
    if not (folder / RUN_FILE).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {RUN_FILE}")
    return read_json(
        folder / RUN_FILE, lambda stored: msgspec.convert(upgrade_description(stored), Description)
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace run.json or summary.json in one step. The caller holds the folder's lock."""
    with atomic_write(path, locked=True) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read_json(path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    """Read run.json or summary.json, and refuse one that is damaged or of another format."""
    try:
        stored = json.loads(path.read_bytes())  # which, unlike msgspec, takes a limit of Infinity
        number = msgspec.convert(stored, dict).get("format")
        if is_too_deep(stored, _DEEPEST):
            raise RecursionError
        if number == FORMAT:
            return parse(stored)
    except RecursionError:
        raise InputError(f"{path} is damaged: it is nested too deeply") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    raise InputError(f"{path} has format {number!r:.40}, and this rollgym reads {FORMAT}")
