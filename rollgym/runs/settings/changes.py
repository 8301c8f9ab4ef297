"""Compares a stored run.json with that of the run which wants to resume it."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from rollgym.core.secrets.finding import HIDDEN
from rollgym.policies.policy import Sampling
from rollgym.runs.settings.description import route_descriptions, with_secrets_hidden
from rollgym.runs.settings.task_set import Digests, TaskSet
from rollgym.scorers.formats import ScorerFormat
from rollgym.scorers.scorer import HELPERS

# The settings that are compared key by key. Any other is one value, even if it is a mapping.
_SECTIONS = {"", "options", "limits", "sampling", "scorer", "scorer.format", "step_search"}
# What a key stands for where one side lacks it, having been written by another release. By default, null.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sampling": msgspec.to_builtins(Sampling()),
    "scorer.format": msgspec.to_builtins(ScorerFormat()),
}
_CODE = {"environment_code", "policy_code", "shape_code"}


def changes(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Name each difference that would make new episodes incomparable with the stored ones."""
    stored, wanted = with_secrets_hidden(stored), with_secrets_hidden(wanted)
    found = list(_differences(_settings(stored, wanted), _settings(wanted, stored), ""))
    found += _route_changes(route_descriptions(stored), route_descriptions(wanted))
    before = stored.get("fingerprints", {})
    for name, fingerprint in wanted["fingerprints"].items():
        if before.get(name, fingerprint) != fingerprint:
            found.append(f"the {name.replace('_', ' ')} changed")
    return found


def amend(
    stored: dict[str, Any],
    wanted: dict[str, Any],
    tasks: TaskSet,
    known: Digests | None,
    *,
    code_changed: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Apply the changes that leave the stored episodes valid, and name them.

    A run may get more samples and more tasks. `known` holds the digests of those that it had.
    """
    amended = copy.deepcopy(stored)
    settings, fingerprints = amended.get("settings", {}), amended.get("fingerprints", {})
    new = wanted["settings"]
    if settings.get("n") and new["n"] > settings["n"]:
        settings["n"] = new["n"]
    if (count := settings.get("task_count")) and tasks.extends(count, fingerprints.get("tasks"), known):
        settings["task_count"], fingerprints["tasks"] = tasks.count, tasks.fingerprint
    if code_changed:
        for name in fingerprints.keys() & wanted["fingerprints"].keys() & _CODE:
            fingerprints[name] = wanted["fingerprints"][name]
        if "code" in (settings.get("scorer") or ()) and "code" in (new["scorer"] or ()):
            settings["scorer"] |= {key: new["scorer"][key] for key in ("code", HELPERS)}
    return amended, changes(stored, amended)


def is_code_change(change: str) -> bool:
    return change.startswith(
        ("the environment code ", "the policy code ", "the shape code ", "scorer.code ", f"scorer.{HELPERS} ")
    )


def upgraded(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Give a run from release 0.1 the fingerprint of its scorer's helper modules, which it lacks.

    They are taken to be as they are now, and any later edit is a change.
    """
    old, new = stored.get("settings", {}).get("scorer"), wanted["settings"].get("scorer")
    if old and new and new.get(HELPERS) and HELPERS not in old and old.get("code") == new["code"]:
        return stored | {"settings": stored["settings"] | {"scorer": old | {HELPERS: new[HELPERS]}}}
    return stored


def _settings(description: dict[str, Any], other: dict[str, Any]) -> Any:
    """The settings, with the options that only the other side has and leaves at their defaults."""
    settings = description.get("settings")
    if not settings or "options" not in settings:
        return settings
    theirs = other.get("settings", {}).get("options", {})
    defaults = {name: theirs[name] for name in other.get("default_options", ()) if name in theirs}
    # Routes are compared one by one.
    return settings | {"options": defaults | settings["options"], "routes": None}


def _route_changes(stored: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    for pattern in stored | wanted:
        if pattern not in stored or pattern not in wanted:
            yield f"the route {pattern!r} was {'removed' if pattern in stored else 'added'}"
            continue
        old, new = stored[pattern], wanted[pattern]
        for difference in _differences(_settings(old, new), _settings(new, old), ""):
            yield f"route {pattern!r}: {difference}"


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if not (name in _SECTIONS and isinstance(old, dict) and isinstance(new, dict)):
        if not _may_be_equal(old, new):
            yield f"{name} was {json.dumps(old)} and is now {json.dumps(new)}"
    elif name == "scorer" and _scorer_kind(old) != _scorer_kind(new):
        yield f"the scorer was {_scorer_name(old)} and is now {_scorer_name(new)}"
    else:
        for key in new | old:
            default = _DEFAULTS.get(name, {}).get(key)
            inner = f"{name}.{key}" if name else key
            if name == "options" and (key in old) != (key in new):
                # An option's null may be a choice, so it is not the same as a missing one.
                yield f"{inner} was {_shown(old, key)} and is now {_shown(new, key)}"
            else:
                yield from _differences(old.get(key, default), new.get(key, default), inner)


def _may_be_equal(old: Any, new: Any) -> bool:
    """A secret is not compared. One side may show what the other hid, if only that had it in a variable."""
    if old == new:
        return True
    if isinstance(old, str) and isinstance(new, str):
        return _may_stand_for(old, new) or _may_stand_for(new, old)
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_may_be_equal(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_may_be_equal, old, new))
    return HIDDEN in (old, new) and all((old, new))


def _may_stand_for(hidden: str, shown: str) -> bool:
    return bool(re.fullmatch(".+".join(map(re.escape, hidden.split(HIDDEN))), shown, re.DOTALL))


def _shown(options: dict[str, Any], key: str) -> str:
    return json.dumps(options[key]) if key in options else "unset"


def _scorer_kind(scorer: dict[str, Any]) -> str:
    return "function" if "function" in scorer else "model"


def _scorer_name(scorer: dict[str, Any]) -> str:
    kind = _scorer_kind(scorer)
    return f"the {kind} {scorer.get(kind)}"
