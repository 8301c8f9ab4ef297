"""Finds rollgym's settings in a trainer's own file."""

from pathlib import Path
from typing import Any, NamedTuple

from rollgym.data.settings import read_document
from rollgym.errors import InputError, first_line, require_extra

#: At the top of slime's config, other keys may be for the user's own hooks.
_SURELY_OURS = ("limits", "options", "faults", "calls", "template_args", "shape", "group_shape", "scorer")
_LOOP_TARGET = "rollgym.trainers.verl.AgentLoop"


class Entry(NamedTuple):
    #: A plain mapping is taken for TRL's, which has no file of its own.
    trainer: str
    #: What a row's `agent_name` calls it, in verl.
    name: str | None
    #: None for an agent loop that is not rollgym's.
    settings: Any


def read_entries(path: Path) -> list[Entry]:
    """Read the settings in a file.

    From slime's custom config, verl's agent loop file, or a plain mapping of settings.
    """
    document = read_document(path)
    if isinstance(document, dict) and "rollgym" in document:
        if astray := [key for key in _SURELY_OURS if key in document]:
            raise InputError(f"{path}: `{astray[0]}` stands beside `rollgym`; indent it under that key")
        return [Entry("slime", None, document["rollgym"] or {})]
    if isinstance(document, dict) and "env" in document:
        return [Entry("trl", None, document)]
    if not (isinstance(document, list) and all(isinstance(item, dict) for item in document)):
        raise InputError(
            f"{path} holds no settings of rollgym: expected a mapping with `env`, slime's custom config "
            "with a `rollgym` key, or verl's list of agent loops"
        )
    entries = list(map(_verl_entry, _resolved(document, path)))
    if all(entry.settings is None for entry in entries):
        raise InputError(f"{path}: no entry has `_target_: rollgym.trainers.verl.AgentLoop`")
    if any(entry.name is None for entry in entries):
        raise InputError(f"{path}: every agent loop needs a `name`")
    return entries


def _verl_entry(item: dict[str, Any]) -> Entry:
    settings = {key: value for key, value in item.items() if key not in ("name", "_target_")}
    target = str(item.get("_target_"))
    is_ours = target.startswith("rollgym.")
    if is_ours and target != _LOOP_TARGET:
        raise InputError(f"`_target_: {target}` names no agent loop. Write {_LOOP_TARGET}")
    return Entry("verl", item.get("name"), settings if is_ours else None)


def _resolved(items: list[dict[str, Any]], path: Path) -> Any:
    """verl reads the file with OmegaConf, which fills in such values as `${oc.env:RETRIEVER}`."""
    if "${" not in str(items):
        return items
    require_extra("verl", "omegaconf", f"Reading the ${{...}} in {path}")
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return [OmegaConf.to_container(OmegaConf.create(item), resolve=True) for item in items]
    except OmegaConfBaseException as error:
        raise InputError(f"{path}: {first_line(error)}") from None
