"""A task with its items and SIDs worked out, whichever of the two its row gave."""

from typing import NamedTuple

from rollgym.core.records import Observation
from rollgym.core.task import Task
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import NO_DELIMITERS, Delimiters, Sid, SidFormat, delimiters_in, sid_format_of
from rollgym.errors import InputError

_NO_SUCH_CODE = "987654321"


class RecCase(NamedTuple):
    sid_format: SidFormat
    #: Empty texts where SIDs stand bare.
    delimiters: Delimiters
    targets: list[Sid]
    history: list[Sid]
    #: Empty without a catalogue, unless the row lists them.
    target_items: list[str]
    history_items: list[str]


def case_of(
    task: Task, catalog: Catalog | None, marked: bool | None, *, whole_answer: bool = False
) -> RecCase:
    """With `whole_answer`, the SIDs in the answer's own thought are targets too, as in OpenOneRec."""
    answer = "".join(task.answer) if isinstance(task.answer, list | tuple) else str(task.answer or "")
    if not whole_answer:
        answer = answer.rpartition("</think>")[2]
    prompt = Observation(task.prompt).text
    sid_format = sid_format_of(answer) or (catalog.sid_format if catalog else None)
    if sid_format is None or not (answer or task.extra.get("target_items")):
        raise InputError(
            f"task {task.label} has no SID as its answer; for item ids, set the option catalog=FILE"
        )
    if sid_format.is_outrun_in(answer):
        raise InputError(
            f"task {task.label} has a broken SID in its answer {answer!r:.80}; "
            "write all the levels in order, with nothing between them"
        )
    if catalog and sid_format != catalog.sid_format:
        raise InputError(
            f"task {task.label} spells a SID {sid_format}, but the catalogue {catalog.sid_format}"
        )

    def sids_of(items: list[str]) -> list[Sid]:
        if items and not catalog:
            raise InputError(f"task {task.label} lists item ids, so set the option catalog=FILE")
        sids = [catalog.sid_of(item) for item in items] if catalog else []
        if None in sids:
            raise InputError(f"task {task.label}: the catalogue has no item {items[sids.index(None)]}")
        return [sid for sid in sids if sid]

    def items_of(sids: list[Sid]) -> list[str]:
        # A SID that names no item is still a target that was missed.
        return [(catalog.items_of(sid) or [sid_format.write(sid)])[0] for sid in sids] if catalog else []

    target_items, history_items = (task.extra.get(name) or [] for name in ("target_items", "history_items"))
    targets = sid_format.find(answer) or sids_of(target_items)
    history = sid_format.find(prompt) or (sids_of(history_items) if isinstance(task.prompt, str) else [])
    if not history and isinstance(task.prompt, str) and "history_items" in task.extra:
        raise InputError(f"task {task.label} has no SID spelled {sid_format} in its history {prompt!r:.80}")
    delimiters = delimiters_in(answer) or delimiters_in(prompt)
    if marked is None:
        # A row of item ids shows no SID, and of the catalogues only MiniOneRec's `<a_1>` goes bare.
        marked = delimiters is not None or (not answer and sid_format.stem != "")
    delimiters = (delimiters or sid_format.delimiters) if marked else NO_DELIMITERS
    return RecCase(sid_format, delimiters, targets, history, target_items or items_of(targets), history_items)


def junk_responses(case: RecCase, prompt: str, catalog: Catalog | None) -> dict[str, str | list[str]]:
    """Responses that should earn nothing.

    An item from the history is an honest guess, and may share a prefix with the target. So the history is
    only ever quoted inside the thought.
    """
    write, target = case.sid_format.write, case.targets[0]
    tokens = case.sid_format.tokens(target)
    stranger = write((_NO_SUCH_CODE,) * len(target))
    history = "".join(map(write, case.history))
    junk: dict[str, str | list[str]] = {
        "echoed prompt": f"<think>{prompt.replace('</think>', '')}</think>",
        "history in the thought": f"<think>{history}</think>{stranger}",
        "target in the thought": f"<think>{write(target)}</think>{stranger}",
        "unclosed thought": f"<think>{write(target)}",
        "second thought": f"<think></think><think>{write(target)}</think>",
        "too few levels": f"<think></think>{''.join(tokens[:-1])}",
    }
    if len(target) > 1:
        junk["levels out of order"] = f"<think></think>{''.join(reversed(tokens))}"
    if catalog:
        junk["no such item"] = f"<think></think>{write((*target[:-1], _NO_SUCH_CODE))}"
    return junk
