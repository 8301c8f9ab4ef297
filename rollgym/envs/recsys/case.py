"""A task with its items and SIDs worked out, whichever of the two its row gave."""

from typing import NamedTuple

from rollgym.core.records import Observation
from rollgym.core.task import Task
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import NO_DELIMITERS, Delimiters, Sid, Spelling, delimiters_in, spelling_of
from rollgym.errors import InputError


class Case(NamedTuple):
    spelling: Spelling
    #: Empty texts where SIDs stand bare.
    delimiters: Delimiters
    targets: list[Sid]
    history: list[Sid]
    #: Empty without a catalogue, unless the row lists them.
    target_items: list[str]
    history_items: list[str]


def case_of(task: Task, catalog: Catalog | None, marked: bool | None, *, whole_answer: bool = False) -> Case:
    """With `whole_answer`, the SIDs in the answer's own thought are targets too, as in OpenOneRec."""
    answer = "".join(task.answer) if isinstance(task.answer, list | tuple) else str(task.answer or "")
    if not whole_answer:
        answer = answer.rpartition("</think>")[2]
    prompt = Observation(task.prompt).text
    spelling = spelling_of(answer) or (catalog.spelling if catalog else None)
    if spelling is None or not (answer or task.extra.get("target_items")):
        raise InputError(
            f"task {task.label} has no SID as its answer; for item ids, set the option catalog=FILE"
        )
    if spelling.is_outrun_in(answer):
        raise InputError(
            f"task {task.label} has a broken SID in its answer {answer!r:.80}; "
            "write all the levels in order, with nothing between them"
        )
    if catalog and spelling != catalog.spelling:
        raise InputError(f"task {task.label} spells a SID {spelling}, but the catalogue {catalog.spelling}")

    def sids_of(items: list[str]) -> list[Sid]:
        if items and not catalog:
            raise InputError(f"task {task.label} lists item ids, so set the option catalog=FILE")
        sids = [catalog.sid_of(item) for item in items] if catalog else []
        if None in sids:
            raise InputError(f"task {task.label}: the catalogue has no item {items[sids.index(None)]}")
        return [sid for sid in sids if sid]

    def items_of(sids: list[Sid]) -> list[str]:
        # A SID that names no item is still a target that was missed.
        return [(catalog.items_of(sid) or [spelling.write(sid)])[0] for sid in sids] if catalog else []

    target_items, history_items = (task.extra.get(name) or [] for name in ("target_items", "history_items"))
    targets = spelling.find(answer) or sids_of(target_items)
    history = spelling.find(prompt) or (sids_of(history_items) if isinstance(task.prompt, str) else [])
    if not history and isinstance(task.prompt, str) and "history_items" in task.extra:
        raise InputError(f"task {task.label} has no SID spelled {spelling} in its history {prompt!r:.80}")
    delimiters = delimiters_in(answer) or delimiters_in(prompt)
    if marked is None:
        # A row of item ids shows no SID, and of the catalogues only MiniOneRec's `<a_1>` goes bare.
        marked = delimiters is not None or (not answer and spelling.stem != "")
    delimiters = (delimiters or spelling.delimiters) if marked else NO_DELIMITERS
    return Case(spelling, delimiters, targets, history, target_items or items_of(targets), history_items)
