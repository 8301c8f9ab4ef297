"""Works out run.json from an open engine: its settings, and the identity of all that it depends on."""

import logging
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollgym.core.choices import Trie
from rollgym.core.reading_settings import DECLARED
from rollgym.core.routing import BySource
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.secrets.hiding import hidden_digests, remember, without_secrets
from rollgym.core.seeds import random_seed, short_digest
from rollgym.core.settings import SHAPE_SETTINGS, Settings
from rollgym.core.task import Task
from rollgym.data.files import TaskFiles
from rollgym.data.paths import content_digest, weights_digest
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.spec import EnvSpec, Route, entry_point_of
from rollgym.errors import InputError
from rollgym.formats.calls import describe_calls
from rollgym.plugins import anchored, fingerprint, helper_files, target_of, users_files
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.policy import Policy
from rollgym.policies.precision import precision_named
from rollgym.rollout.engine import Engine
from rollgym.rollout.group_shaping import GroupShaping, group_function
from rollgym.rollout.shaping import shape_function, shape_name, unwrapped
from rollgym.rollout.trajectory import FORMAT
from rollgym.runs.description import Description, Origin, RouteOrigin, as_json
from rollgym.scorers.scorer import Scorer
from rollgym.tools.tool import Tool, ToolServer

log = logging.getLogger(__name__)

#: The names that an environment's `depends_on` might use too.
_OUR_FINGERPRINTS = (
    "tasks",
    "tokenizer",
    "chat_template",
    "choices",
    "environment_code",
    "entry_point_code",
    "shape_code",
    "group_shape_code",
    "ranking_judges",
)


def describe(engine: Engine, task_count: int | None = None, n: int | None = None) -> Description:
    """Describe a run of `n` episodes for each task. A training record has neither number.

    It has no sampling either, which is the trainer's, and no identities, since it is never resumed.
    """
    policy, routes, is_run = engine.policy, engine.runner.routes, n is not None
    tokenizer = None if isinstance(policy, ChatClient) else engine.tokenizer
    tables = b"".join(trie.table.tobytes() for trie in choices_of(engine).values())
    description = Description(
        format=FORMAT,
        settings=stored_form(engine.settings) | {"model": policy.model, "n": n, "task_count": task_count},
        fingerprints={
            "tokenizer": tokenizer and tokenizer.fingerprint,
            "chat_template": tokenizer and short_digest(repr(tokenizer.chat_template).encode()),
            "choices": short_digest(tables) if tables else None,
        },
        group_seed=random_seed() if engine.settings.seed is None else engine.settings.seed,
        precision=None if isinstance(policy, ChatClient) else precision_named(policy.precision),
        tokenizer=_absolute_if_folder(tokenizer.name) if tokenizer else None,
        versions={name: version(name) for name in ("rollgym", "transformers", "tokenizers")}
        | {"python": platform.python_version()},
    )
    _describe_policy(description, policy, with_identity=is_run)
    _describe_scorer(description, engine.scoring.scorer if engine.scoring else None)
    for pattern, route in routes.patterns.items():
        settings = description.settings
        if route.settings.name is None:
            settings["sampling"] = as_json(route.sampling)
        else:
            settings = settings.setdefault("routes", {}).setdefault(pattern, {})
            settings["temperature"] = route.sampling.temperature if is_run else None
        settings["limits"] = as_json(route.pool.limits)
    if not is_run:
        description.settings["sampling"] = None
    pools = routes.map(lambda route: route.pool) if is_run else None
    describe_environment(description, engine.spec, engine.routes, pools)
    describe_shapes(
        description, engine.spec, engine.settings, [route.group_shaping for route in routes.values]
    )
    return description


def stored_form(settings: Settings) -> dict[str, Any]:
    """The settings that decide results, as JSON data."""
    stored: dict[str, Any] = {}
    for setting in DECLARED.values():
        if setting.about.decides:
            section = stored.setdefault(setting.section, {}) if setting.section else stored
            section[setting.field] = setting.value_in(settings)
    # The scorer and the shapes are described once they are loaded.
    return dict(
        as_json(
            stored | {"calls": describe_calls(settings.calls), "scorer": None, "shape": [], "group_shape": []}
        )
    )


def describe_environment(
    description: Description, spec: EnvSpec, routes: BySource[Route], pools: BySource[Pool[Env]] | None
) -> None:
    """Put in the environment, its options and, given its open `pools`, what it depends on."""
    description.settings |= {"env": Path(spec.name).name, "options": {}}
    remember([route.spec.options for route in routes.values])  # since one option may quote another's secret
    for pattern, route in routes.patterns.items():
        options, defaults = as_json(route.spec.options), _options_at_default(route.spec.options)
        if route.name is None:
            settings, prefix, description.default_options = description.settings, "", defaults
        else:
            settings, prefix = description.settings["routes"][pattern], f"{pattern}/"
            settings["name"], description.routes_default_options[pattern] = route.name, defaults
        # Without its folder, so that a project can move. The file's content is fingerprinted.
        settings |= {"env": Path(route.spec.name).name, "calls": describe_calls(route.calls)}
        settings["options"] = {
            name: _hidden(description, name, value, prefix) for name, value in options.items()
        }
        if entry := entry_point_of(route.spec):  # an upgrade may give the name to another class of one file
            description.fingerprints[f"{prefix}entry_point_code"] = entry.value
        if hidden := [name for name, value in settings["options"].items() if HIDDEN in str(value)]:
            # An ordinary option may have been taken for a secret, which only the user can tell.
            log.info(
                "secrets in these options are hidden in the run and from the model: %s", ", ".join(hidden)
            )
        if pools:
            pool = pools.patterns[pattern]
            with pool.borrow() as env:
                _depend_on(description, {**env.depends_on(), **pool.toolbox.depends_on()}, prefix)
    code = {_environment_code(route.spec.env_class) for route in routes.values}
    description.fingerprints["environment_code"] = "+".join(sorted(filter(None, code))) or None


def describe_shapes(
    description: Description, spec: EnvSpec, settings: Settings, opened: Iterable[GroupShaping | None]
) -> None:
    """Put in the shapes and group shapes, of the whole and of each route. `opened` are the routes'."""
    for name, load in (("shape", shape_function), ("group_shape", group_function)):
        shapes = list(getattr(settings, name))
        description.settings[name] = list(map(shape_name, shapes))
        for pattern, route in spec.routes.patterns.items():
            stored = description.settings.get("routes", {}).get(pattern, {})
            stored.pop(f"own_{name}", None)
            if (own := getattr(route, name)) is not None:
                stored[f"own_{name}"] = list(map(shape_name, own))
                shapes += own
        if shapes:
            files = users_files(unwrapped(load(shape)) for shape in shapes)
            description.fingerprints[f"{name}_code"] = fingerprint(files) if files else None
    if judges := [judge.identity for shaping in opened if shaping for judge in shaping.judges]:
        description.fingerprints["ranking_judges"] = as_json(judges)


def origin_of(spec: EnvSpec, routes: BySource[Route], tasks: Iterable[Task], settings: Settings) -> Origin:
    """Note where a run's environment and tasks came from.

    `routes` are the spec's, with their calls settled.
    """
    origin = Origin(env=spec.name, directory=str(Path.cwd()))
    for pattern, route in routes.patterns.items():
        place = origin if route.name is None else origin.routes.setdefault(pattern, RouteOrigin())
        own_file = None if isinstance(route.spec.target, str) else target_of(route.spec.target)
        place.env = own_file or route.spec.name
        place.calls = anchored(route.calls) if isinstance(route.calls, str) else None
    if isinstance(tasks, TaskFiles):
        origin.task_files = [str(one.absolute() if isinstance(one, Path) else one) for one in tasks.places]
        origin.task_commits = dict(tasks.commits)
        origin.columns, origin.skip_blank_answers = dict(tasks.columns), tasks.skip_blank_answers
    owners: list[tuple[RouteOrigin, Settings | Route]] = [(origin, settings)]
    owners += ((place, spec.routes.patterns[pattern]) for pattern, place in origin.routes.items())
    for (place, owner), name in product(owners, SHAPE_SETTINGS):
        if (shapes := getattr(owner, name)) and all(isinstance(shape, str) for shape in shapes):
            setattr(place, name, list(shapes))
    return origin


def choices_of(engine: Engine) -> Mapping[str, Trie]:
    """The token ids that an open engine's constrained turns can choose from."""
    tries: dict[str, Trie] = {}
    for route in engine.runner.routes.values:
        for name, trie in route.model.tries.items():
            known = tries.setdefault(choices_key(route.settings.name, name), trie)
            if not np.array_equal(known.table, trie.table):
                raise InputError(
                    f"two routes called {route.settings.name!r} constrain turns to different choices; "
                    "give each its own `name`"
                )
    return tries


def choices_key(environment: str | None, name: str) -> str:
    """What a run stores a set of choices under. Two routes of a mix may use one name."""
    return name if environment is None else f"{environment}/{name}"


def _describe_policy(description: Description, policy: Policy | ChatClient, *, with_identity: bool) -> None:
    for name in ("model", "template_args"):
        description.settings[name] = _hidden(description, name, description.settings[name])
    if isinstance(policy, ChatClient):
        description.settings["chat_api"] = True
    if with_identity:
        _depend_on(description, policy.depends_on(), "policy_")
    if target := target_of(type(policy)):
        files = users_files([type(policy)], Path(target.rpartition(":")[0]))
        description.fingerprints["policy_code"] = fingerprint(files)


def _describe_scorer(description: Description, scorer: Scorer | None) -> None:
    if scorer is None:
        return
    identity = as_json(scorer.identity | {"reduce": scorer.reduce})
    description.fingerprints |= {
        "scorer_code": identity.pop("code", None),
        "scorer_helper_code": identity.pop("helpers", None),
    }
    _depend_on(description, {"weights": weights_digest(identity.get("model"))}, "scorer_")
    description.settings["scorer"] = _hidden(description, "scorer", identity)


def _depend_on(description: Description, identities: Mapping[str, Any], prefix: str) -> None:
    """Store identities as fingerprints. None stands for what cannot be seen, such as distant weights."""
    for name, value in identities.items():
        if value is not None:
            key = f"own_{name}" if prefix + name in _OUR_FINGERPRINTS else prefix + name
            plain = msgspec.to_builtins(value, enc_hook=_digest_of, str_keys=True, order="deterministic")
            description.fingerprints[key] = _hidden(description, name, as_json(plain), prefix)


def _digest_of(path: object) -> str:
    """What stands for a file or a folder, wherever it is."""
    if not isinstance(path, Path):
        raise InputError(f"depends_on gives {path!r:.60}, which is neither JSON data nor a Path")
    if not path.exists():
        raise InputError(f"depends_on names {path}, which does not exist")
    files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return short_digest(
        ascii([[str(file.relative_to(path)) for file in files], content_digest(files)]).encode()
    )


def _hidden(description: Description, name: str, value: Any, prefix: str = "") -> Any:
    """The value without its secrets. What is left out is noted by digests, so that a change still shows."""
    shown = without_secrets({name: value})[name]
    if shown != value:
        digests = hidden_digests(value, name)
        description.fingerprints[f"hidden_part_of_{prefix}{name}"] = digests.ordinary
        description.keys[prefix + name] = digests.keys
    return shown


def _options_at_default(options: Any) -> list[str]:
    """The names of the options that are at their defaults, which another release may not have had."""
    info: Any = msgspec.inspect.type_info(type(options))
    names = []
    for field in info.fields:
        has_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_factory else field.default
        if getattr(options, field.name) == default:
            names.append(field.encode_name)
    return names


def _environment_code(kind: type[Env]) -> str | None:
    """The fingerprint of the user's part of an environment. A built-in has none."""
    parts = [
        *(base for base in kind.__mro__ if issubclass(base, Env)),
        *(tool.function for tool in kind.tools if isinstance(tool, Tool)),
    ]
    files = users_files(parts)
    scripts = [file for server in kind.tools if isinstance(server, ToolServer) for file in server.files]
    files += [*scripts, *helper_files(scripts)]
    return fingerprint(files) if files else None


def _absolute_if_folder(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).is_dir() else name
