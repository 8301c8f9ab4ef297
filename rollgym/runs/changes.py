"""Compares a stored run.json with that of the run which wants to resume it."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollgym.core.reading_settings import SECTIONS
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.settings import Settings
from rollgym.runs.describing import stored_form
from rollgym.runs.description import Description, Digests, TaskSet, as_json
from rollgym.scorers.formats import ScorerFormat

# The settings that are compared key by key. Any other is one value, even if it is a mapping.
_SECTIONS = {"", "options", "scorer", "scorer.format", *SECTIONS}
_BLANK = stored_form(Settings())
# What a key stands for where one side lacks it, having been written by another release. By default, null.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "": _BLANK | {"chat_api": False},
    **{section: _BLANK.get(section, {}) for section in SECTIONS},
    "scorer.format": as_json(ScorerFormat()),
}


class Change(NamedTuple):
    text: str
    #: Whether `--code-changed` accepts it.
    is_code: bool = False


def changes(stored: Description, wanted: Description) -> list[Change]:
    """Each difference that would make new episodes incomparable with the stored ones.

    A fingerprint that only one side has is no difference, since the other could not know it.
    """
    found = list(map(Change, _setting_changes(stored, wanted)))
    for name, new in wanted.fingerprints.items():
        if not _may_be_equal(stored.fingerprints.get(name, new), new):
            found.append(Change(f"the {name.replace('_', ' ')} changed", _is_code(name)))
    return found


def amended(
    stored: Description, wanted: Description, tasks: TaskSet, known: Digests | None, *, code_changed: bool
) -> Description:
    """The stored description, with those of the changes that leave its episodes valid.

    A run may get more samples and more tasks. `known` holds the digests of the tasks that it had.
    """
    grown, was = copy.deepcopy(stored), stored.known
    if was.n and (wanted.known.n or 0) > was.n:
        grown.settings["n"] = wanted.known.n
    if was.task_count and tasks.extends(was.task_count, stored.fingerprints["tasks"], known):
        grown.settings["task_count"], grown.fingerprints["tasks"] = tasks.count, tasks.fingerprint
    if code_changed:
        grown.fingerprints |= {name: new for name, new in wanted.fingerprints.items() if _is_code(name)}
    return grown


def _is_code(fingerprint: str) -> bool:
    return fingerprint.endswith("_code")


def _setting_changes(stored: Description, wanted: Description) -> Iterator[str]:
    old, new = ((one.shown_settings | {"routes": None}, one.default_options) for one in (stored, wanted))
    yield from _route_changes(*old, *new)
    old_routes, new_routes = (one.shown_settings.get("routes", {}) for one in (stored, wanted))
    for pattern in old_routes | new_routes:
        if pattern not in old_routes or pattern not in new_routes:
            yield f"the route {pattern!r} was {'removed' if pattern in old_routes else 'added'}"
            continue
        old_defaults, new_defaults = (one.routes_default_options.get(pattern, []) for one in (stored, wanted))
        for difference in _route_changes(
            old_routes[pattern], old_defaults, new_routes[pattern], new_defaults
        ):
            yield f"route {pattern!r}: {difference}"


def _route_changes(
    old: dict[str, Any], old_defaults: list[str], new: dict[str, Any], new_defaults: list[str]
) -> Iterator[str]:
    """An option that only one side has is no difference, if it is at its default there."""

    def filled(own: dict[str, Any], other: dict[str, Any], defaults: list[str]) -> dict[str, Any]:
        theirs = {name: value for name, value in other.get("options", {}).items() if name in defaults}
        return own | {"options": theirs | own.get("options", {})}

    return _differences(filled(old, new, new_defaults), filled(new, old, old_defaults), "")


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
