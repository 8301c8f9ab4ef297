"""Whether BFCL's gold calls reach a tool with their own values and types, under each of TRL's chat templates.

A template writes each call, its format reads it back, and a tool made from the row's schema is called.
BFCL lists the values that it accepts for an argument. The first is taken, and "" leaves the argument out.

python -m benchmarks.bfcl gorilla/berkeley-function-call-leaderboard/bfcl_eval/data [TEMPLATE...]
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollgym import Call, InputError, Message, Tool, ToolError, tool
from rollgym.formats.chat_format import ChatFormat
from rollgym.formats.template import calling
from rollgym.formats.turns import written_turn
from rollgym.policies.tokenizer import Tokenizer
from tests.support.vocabularies import for_template, trl_templates

CATEGORIES = ("simple_python", "live_simple", "parallel_multiple")


class Row(NamedTuple):
    id: str
    tools: dict[str, Tool]
    calls: list[Call]


def first_values(accepted: Any) -> Any:
    if isinstance(accepted, list):
        return [first_values(item) for item in accepted]
    if isinstance(accepted, dict) and all(isinstance(values, list) for values in accepted.values()):
        return {
            key: first_values(values[0]) for key, values in accepted.items() if values and values[0] != ""
        }
    return accepted


def read_rows(data: Path) -> Iterator[Row]:
    for category in CATEGORIES:
        questions, answers = (
            map(json.loads, (folder / f"BFCL_v4_{category}.json").read_text().splitlines())
            for folder in (data, data / "possible_answer")
        )
        for question, answer in zip(questions, answers, strict=True):
            tools = {given["name"]: tool(lambda **got: got, **given) for given in question["function"]}
            golds = (pair for gold in answer["ground_truth"] for pair in gold.items())
            yield Row(answer["id"], tools, [Call(name, first_values(accepted)) for name, accepted in golds])


def spelled(value: Any) -> str:
    """As JSON, since 1 == 1.0 == True."""
    return json.dumps(value, sort_keys=True)


def objection(row: Row, call: Call) -> str | None:
    """Why the call contradicts its own schema, if it does."""
    try:
        row.tools[call.name].bind(call.arguments)
    except ToolError as error:
        return str(error)
    return None


def measure(name: str, chat: ChatFormat, rows: list[Row]) -> None:
    whole_rows = parsed = arrived = 0
    for row in rows:
        offering = chat.offering(list(row.tools.values()))
        offering.prompt([Message("user", "Hello.")])
        before = parsed
        for gold in row.calls:
            calls = offering.parse(written_turn(chat.template, calling([gold]))).calls
            if spelled([(call.name, call.arguments) for call in calls]) != spelled(
                [(gold.name, gold.arguments)]
            ):
                print(f"  {row.id}: {gold.arguments} is read as {calls}")
                continue
            parsed += 1
            if objection(row, calls[0]) is None:
                arrived += spelled(row.tools[gold.name].bind(calls[0].arguments)()) == spelled(gold.arguments)
        whole_rows += parsed - before == len(row.calls)
    print(f"{name}: {whole_rows} rows and {parsed} calls parse back, and {arrived} calls reach their tool")


def main(data: Path, names: list[str]) -> None:
    rows = list(read_rows(data))
    print(f"{len(rows)} rows with {sum(len(row.calls) for row in rows)} calls")
    for row in rows:
        for why in filter(None, (objection(row, call) for call in row.calls)):
            print(f"  {row.id} contradicts its schema: {why}")
    paths = [path for path in sorted(trl_templates().glob("*.jinja")) if not path.stem.endswith("_training")]
    for path in paths:
        if names and path.stem not in names:
            continue
        try:
            chat = ChatFormat(Tokenizer(for_template(path.read_text())), (), "auto")
        except InputError:  # it has no native calls
            continue
        measure(path.stem, chat, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
