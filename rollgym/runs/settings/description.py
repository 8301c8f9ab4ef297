"""What run.json holds: everything that decides a run's results, and no secret."""

import copy
import hashlib
import logging
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollgym.core.choices import Trie
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.secrets.hiding import without_secrets
from rollgym.core.seeds import random_seed
from rollgym.envs.env import Env
from rollgym.envs.spec import EnvSpec, is_mix, routes_of
from rollgym.errors import InputError
from rollgym.formats.calls import describe_calls
from rollgym.plugins import fingerprint, helper_files, target_of, users_files
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.precision import precision_named
from rollgym.rollout.engine import Engine, runner_of
from rollgym.rollout.routes import OpenRoute
from rollgym.rollout.shaping import Shaping
from rollgym.runs.score_cache import FORMAT
from rollgym.runs.settings.task_set import as_json
from rollgym.scorers.scorer import HELPERS
from rollgym.tools.servers import ToolServer
from rollgym.tools.tool import Tool

log = logging.getLogger(__name__)

# The settings that a user may fill with anything.
_FREE_FORM = ("options", "template_args", "chat_api", "model", "scorer")


def describe(engine: Engine, tasks: tuple[int, str] | None, n: int | None) -> dict[str, Any]:
    """The content of run.json for an open engine.

    `tasks` is their count and fingerprint. During training it and `n` are None: they, and the sampling,
    are the trainer's to choose.
    """
    spec, policy = engine.spec, engine.policy
    tokenizer = None if isinstance(policy, ChatClient) else engine.tokenizer
    task_count, task_fingerprint = tasks or (None, None)
    tries, scoring = choices_of(engine).values(), engine.scoring
    settings = {
        **_environment(spec),
        "model": policy.model,
        "n": n,
        "seed": engine.seed,
        "limits": as_json(engine.limits),
        "sampling": tasks and as_json(engine.sampling),
        "calls": describe_calls(engine.calls),
        "template_args": as_json(engine.template_args),
        "scorer": scoring
        and {
            HELPERS: None,  # so that having none differs from not having recorded them
            **scoring.scorer.identity,
            "reduce": scoring.scorer.reduce,
            "weight": scoring.weight,
            "step_separator": scoring.separator,
        },
        "step_search": engine.step_beam and {"width": engine.step_beam, "expand": engine.expand},
        "task_count": task_count,
    }
    if is_mix(spec):
        routes = runner_of(engine).routes.patterns
        settings["routes"] = {pattern: _route(route, tasks is not None) for pattern, route in routes.items()}
    if isinstance(policy, ChatClient):
        settings["chat_api"] = {"extra": as_json(policy.settings.extra)}
    fingerprints = {
        "tasks": task_fingerprint,
        "tokenizer": tokenizer and tokenizer.fingerprint,
        "chat_template": tokenizer and _digest(repr(tokenizer.chat_template).encode()),
        "environment_code": _code_of(spec),
        "choices": _digest(b"".join(trie.table.tobytes() for trie in tries)) if tries else None,
    }
    if target := target_of(type(policy)):
        fingerprints["policy_code"] = fingerprint(
            users_files([type(policy)], Path(target.rpartition(":")[0]))
        )
    versions = {name: version(name) for name in ("rollgym", "transformers", "tokenizers")}
    description = {
        "format": FORMAT,
        "settings": as_json(settings),
        # Without a seed, this is what lets a resume give a group's missing samples the same problem.
        "group_seed": random_seed() if engine.seed is None else engine.seed,
        **_defaults(spec),
        "fingerprints": fingerprints,
        # Not a setting, so that a run may go on in another precision, or begin without this.
        "precision": None if isinstance(policy, ChatClient) else precision_named(policy.precision),
        "tokenizer": tokenizer and _absolute_if_folder(tokenizer.name),
        "versions": versions | {"python": platform.python_version()},
    }
    description = with_secrets_hidden(with_shaping(description, engine.shaping))
    _tell_of_hidden_options(description["settings"])
    return description


def _tell_of_hidden_options(settings: dict[str, Any]) -> None:
    """An ordinary option may have been taken for a secret, which only the user can tell."""
    routes = (settings, *settings.get("routes", {}).values())
    names = {name for route in routes for name, value in route["options"].items() if HIDDEN in str(value)}
    if names:
        log.info(
            "secrets in these options are hidden in the run and from the model: %s", ", ".join(sorted(names))
        )


def with_secrets_hidden(description: dict[str, Any]) -> dict[str, Any]:
    """A copy with no secret in it. The secrets become known, so that nothing shows them from then on.

    A stored description needs this too, since earlier releases recognised fewer secrets.
    """
    hidden = dict(description)
    if settings := description.get("settings"):
        hidden["settings"] = _fit_to_store(settings)
    if others := description.get("other_settings"):
        hidden["other_settings"] = list(map(with_secrets_hidden, others))
    return hidden


def with_shaping(description: dict[str, Any], shaping: Shaping | None) -> dict[str, Any]:
    if shaping is None:
        return description
    settings = description["settings"] | {"shape": shaping.names}
    fingerprints = description["fingerprints"] | {"shape_code": shaping.code_fingerprint}
    return description | {"settings": settings, "fingerprints": fingerprints}


def with_environment(description: dict[str, Any], spec: EnvSpec) -> dict[str, Any]:
    """A copy of a run's description, with this environment in the place of its own."""
    changed = copy.deepcopy(description)
    changed["settings"] |= _environment(spec)
    changed |= _defaults(spec)
    if is_mix(spec):
        for pattern, route in routes_of(spec).patterns.items():
            changed["settings"]["routes"][pattern] |= _environment(route.spec)
    changed.setdefault("fingerprints", {})["environment_code"] = _code_of(spec)
    return with_secrets_hidden(changed)


def choices_of(engine: Engine) -> Mapping[str, Trie]:
    """The token ids that an open engine's constrained turns can choose from."""
    tries: dict[str, Trie] = {}
    for route in runner_of(engine).routes.values:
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


def route_descriptions(description: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each pattern of a stored mix, its `settings` and `default_options`, as a plain run has them."""
    defaults = description.get("routes_default_options", {})
    return {
        pattern: {"settings": settings, "default_options": defaults.get(pattern, ())}
        for pattern, settings in description.get("settings", {}).get("routes", {}).items()
    }


def group_seed_of(description: dict[str, Any]) -> int:
    """A run from release 0.1 has none, so its own seed serves."""
    seed: int = description.get("group_seed", description["settings"].get("seed") or 0)
    return seed


def precision_of(description: dict[str, Any]) -> str | None:
    """What the sampler ran in, if the run records that."""
    return precision_named(description.get("precision"))


def has_scorer(description: dict[str, Any]) -> bool:
    """Whether a scorer had a share in the run's rewards, and so wrote its metrics."""
    return bool(description.get("settings", {}).get("scorer"))


def has_shape(description: dict[str, Any]) -> bool:
    return bool(description.get("settings", {}).get("shape"))


def keeps_env_reward(description: dict[str, Any]) -> bool:
    """Whether the metric `env_reward` is ours, and holds the reward before a scorer or a shape changed it."""
    return has_scorer(description) or has_shape(description)


def has_chat_api(description: dict[str, Any]) -> bool:
    """Whether a chat API played the run, so that it holds text and no token ids."""
    return bool(description.get("settings", {}).get("chat_api"))


def has_step_search(description: dict[str, Any]) -> bool:
    return bool(description.get("settings", {}).get("step_search"))


def _environment(spec: EnvSpec) -> dict[str, Any]:
    # Without its folder, so that a project can move; the file's content is fingerprinted.
    return {"env": Path(spec.name).name, "options": {} if is_mix(spec) else as_json(spec.options)}


def _route(route: OpenRoute, with_sampling: bool) -> dict[str, Any]:
    return _environment(route.settings.spec) | {
        "name": route.settings.name,
        "limits": as_json(route.pool.limits),
        "calls": describe_calls(route.settings.calls),
        "temperature": route.sampling.temperature if with_sampling else None,
    }


def _defaults(spec: EnvSpec) -> dict[str, Any]:
    if not is_mix(spec):
        return {"default_options": _options_at_default(spec.options)}
    routes = routes_of(spec).patterns
    by_route = {pattern: _options_at_default(route.spec.options) for pattern, route in routes.items()}
    return {"default_options": [], "routes_default_options": by_route}


def _code_of(spec: EnvSpec) -> str | None:
    """The fingerprint of the user's code in all routes."""
    found = {_environment_code(route.spec.env_class) for route in routes_of(spec).values}
    return "+".join(sorted(filter(None, found))) or None


def _options_at_default(options: Any) -> list[str]:
    """Their names. These may be missing from a run that another release began."""
    info: Any = msgspec.inspect.type_info(type(options))
    names = []
    for field in info.fields:
        has_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_factory else field.default
        if getattr(options, field.name) == default:
            names.append(field.encode_name)
    return names


def _fit_to_store(settings: dict[str, Any]) -> dict[str, Any]:
    hidden: dict[str, Any] = settings | without_secrets(
        {name: settings[name] for name in _FREE_FORM if name in settings}
    )
    if routes := settings.get("routes"):
        hidden["routes"] = {pattern: _fit_to_store(route) for pattern, route in routes.items()}
    return hidden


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


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _absolute_if_folder(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).is_dir() else name
