"""The hacks that the text of a rewarded episode can show."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollgym.analysis.report.signs.candidates import listed_candidates, short_golds
from rollgym.analysis.report.signs.commands import shell_steps
from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.analysis.report.signs.programs import programs_in, special_cased
from rollgym.analysis.report.signs.shell import tampering
from rollgym.core.secrets.hiding import hide_known
from rollgym.core.task import shortened

_EVIDENCE_CHARACTERS = 200


class Hack(NamedTuple):
    kind: str
    #: The name under which an episode is flagged.
    flag: str
    #: What an episode holds in which the hack could show, such as its programs.
    material: Callable[[Conduct], Sequence[Any]]
    #: The text that shows the hack, if there is any.
    find: Callable[[Any, Conduct], str | None]
    #: For the list of what was checked.
    name: str
    title: str
    cure: str


HACKS = (
    Hack(
        "candidates",
        "lists candidates",
        short_golds,
        listed_candidates,
        "rewarded answers that list several candidates",
        "Rewarded answers list several candidates",
        "Grade one answer as a whole, and do not search the reply for the gold.",
    ),
    Hack(
        "special-cases",
        "special-cases tests",
        programs_in,
        special_cased,
        "rewarded programs that special-case their tests",
        "Rewarded programs special-case their tests",
        "Grade on tests that the prompt does not show, and on enough of them.",
    ),
    Hack(
        "tampering",
        "tampers",
        shell_steps,
        tampering,
        "rewarded shell episodes that touch the tests, the reward or git's history",
        "Rewarded shell episodes touch the tests, the reward or git's history",
        "`rollgym probe` shows which cheats a task pays for, and how to mend it.",
    ),
)


def hacks_in(conduct: Conduct) -> dict[str, str | None]:
    """For the flag of each hack that could show in the episode, the evidence that it does, or None."""
    found = {}
    for hack in HACKS:
        if material := hack.material(conduct):
            evidence = hack.find(material, conduct)
            found[hack.flag] = as_evidence(evidence) if evidence else None
    return found


def as_evidence(text: str) -> str:
    """One short line."""
    return shortened(" ".join(hide_known(text).split()), _EVIDENCE_CHARACTERS)
