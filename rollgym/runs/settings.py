"""What run.json holds: everything that decides a run's results, and no secret."""

import hashlib
import json
import platform
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.plugins import users_files
from rollgym.rollout.engine import Engine
from rollgym.rollout.record import FORMAT

_SECRET_NAME = re.compile(
    r"(^|(api|access|auth|bearer|hf|private|secret)[_-]?)(key|token)$|(secret|password|authorization|credentials?)$",
    re.I,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^?\s]*\?)\S+")
_HIDDEN = "[hidden]"


class TaskSet(msgspec.Struct, frozen=True):
    count: int
    fingerprint: str


def survey(tasks: Iterable[Task]) -> TaskSet:
    """Read every task once, which also finds a bad row before any episode runs."""
    digest, count = hashlib.sha256(), 0
    for task in tasks:
        digest.update(json.dumps(_plain(task)).encode())
        count += 1
    return TaskSet(count, digest.hexdigest()[:16])


def describe(engine: Engine, tasks: TaskSet | None, n: int | None) -> dict[str, Any]:
    """During training `tasks` and `n` are None: they, and the sampling, are the trainer's to choose."""
    spec, tokenizer = engine.spec, engine.tokenizer
    tries, judge = engine._open_stage.tries.values(), engine._open_stage.judge
    settings = {
        # Without its folder, so that a project can move; the file's content is fingerprinted.
        "env": Path(spec.name).name,
        "options": _hide(_plain(spec.options)),
        "model": engine.policy.model,
        "n": n,
        "seed": engine.seed,
        "limits": _plain(engine.limits),
        "sampling": tasks and _plain(engine.sampling),
        "calls": engine.calls,
        "template_args": _plain(engine.template_args),
        "scorer": judge
        and {
            **judge.scorer.identity,
            "reduce": judge.scorer.reduce,
            "weight": judge.weight,
            "step_separator": judge.separator,
        },
        "step_search": engine.step_beam and {"width": engine.step_beam, "expand": engine.expand},
        "task_count": tasks and tasks.count,
    }
    fingerprints = {
        "tasks": tasks and tasks.fingerprint,
        "tokenizer": tokenizer.fingerprint,
        "chat_template": _digest(repr(tokenizer.source.chat_template).encode()),
        "environment_code": _digest(code) if (code := _users_code(spec.env_class)) else None,
        "choices": _digest(b"".join(trie.table.tobytes() for trie in tries)) if tries else None,
    }
    versions = {name: version(name) for name in ("rollgym", "transformers", "tokenizers")}
    return {
        "format": FORMAT,
        "settings": _plain(settings),
        "fingerprints": fingerprints,
        "tokenizer": str(Path(tokenizer.name).absolute()) if _is_folder(tokenizer.name) else tokenizer.name,
        "versions": versions | {"python": platform.python_version()},
    }


def changes(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """What would make new episodes incomparable with the stored ones."""
    found = list(_differences(stored.get("settings"), wanted["settings"], ""))
    before = stored.get("fingerprints", {})
    for name, fingerprint in wanted["fingerprints"].items():
        if before.get(name, fingerprint) != fingerprint:
            found.append(f"the {name.replace('_', ' ')} changed")
    return found


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and name != "template_args":
        # A setting that only one side has came with another release, at a default that changes nothing.
        for key in (key for key in new if key in old):
            inner = f"{name}.{key}" if name else key
            free_form = name == "options" and old[key] != new[key]
            yield from (
                [_was(inner, old[key], new[key])] if free_form else _differences(old[key], new[key], inner)
            )
    elif old != new:
        yield _was(name, old, new)


def _was(name: str, old: Any, new: Any) -> str:
    return f"{name} was {json.dumps(old)} and is now {json.dumps(new)}"


def _plain(value: Any) -> Any:
    return json.loads(
        json.dumps(msgspec.to_builtins(value, enc_hook=repr, str_keys=True, order="deterministic"))
    )


def _hide(value: Any) -> Any:
    match value:
        case dict():
            return {
                k: _HIDDEN if isinstance(v, str) and _SECRET_NAME.search(k) else _hide(v)
                for k, v in value.items()
            }
        case list():
            return list(map(_hide, value))
        case str():
            return _URL_QUERY.sub(rf"\1{_HIDDEN}", _URL_LOGIN.sub(f"{_HIDDEN}@", value))
    return value


def _users_code(kind: type[Env]) -> bytes:
    parts = [
        *(base for base in kind.__mro__ if issubclass(base, Env)),
        *(tool.function for tool in kind.tools),
    ]
    return b"".join(path.read_bytes() for path in users_files(parts))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _is_folder(name: str) -> bool:
    return bool(name) and Path(name).is_dir()
