"""verl's agent loop file, and whether a run's rows reach the entries in it that are ours."""

import logging
from collections.abc import Sequence
from typing import Any

from rollgym.errors import InputError

log = logging.getLogger(__name__)
DEFAULT_LOOP = "actor_rollout_ref.rollout.agent.default_agent_loop"


def our_entries(config: Any) -> dict[str, dict[str, Any]]:
    """The settings of each entry whose target is rollgym's loop, by its name."""
    from omegaconf import OmegaConf
    from verl.utils.import_utils import resolve_config_path

    path = OmegaConf.select(config, "actor_rollout_ref.rollout.agent.agent_loop_config_path")
    if not path:
        return {}
    entries = OmegaConf.to_container(OmegaConf.load(resolve_config_path(path)))
    return {
        entry["name"]: {key: value for key, value in entry.items() if key not in ("name", "_target_")}
        for entry in entries
        if str(entry.get("_target_")).startswith("rollgym.")
    }


class LoopNames:
    """Checks each batch's `agent_name` column, which outranks the default loop without a word."""

    def __init__(self, config: Any) -> None:
        self._ours = set(our_entries(config))
        self._default = config.actor_rollout_ref.rollout.agent.default_agent_loop
        self._noted: set[str] = set()

    def of_rows(self, column: Sequence[str | None] | None, rows: int) -> list[str]:
        """Each row's loop. A row has no name if it comes from a file that lacks the column."""
        if column is None and self._ours and self._default not in self._ours:
            raise InputError(
                f"rollgym would play no episode: the rows have no `agent_name`, and verl's default loop is "
                f"{self._default}. Set {DEFAULT_LOOP}={min(self._ours)}."
            )
        names = [name or self._default for name in ([None] * rows if column is None else column)]
        if self._ours:
            for name in sorted(set(names) - self._ours - self._noted):
                self._noted.add(name)
                log.warning("rollgym does not play the rows whose `agent_name` is %s", name)
        return names
