"""The share of BigCodeBench's reference solutions that pass, with the tests apart and in the same process.

python -m benchmarks.bigcodebench BigCodeBench.jsonl.gz

Only rows that need just the standard library or NumPy, and do no I/O, are run. That is decided by reading
the solution and the tests, before anything runs.
"""

import ast
import asyncio
import re
import sys
from pathlib import Path

from benchmarks.figures import report
from rollgym.core.text import last_block
from rollgym.data.rows import read_rows
from rollgym.envs.code import rows
from rollgym.envs.code.grader import Grader
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox

FILES = {"os", "pathlib", "shutil", "glob", "tempfile", "sqlite3", "zipfile", "tarfile", "shelve", "logging"}
NETWORK = {"socket", "ssl", "http", "ftplib", "smtplib", "imaplib", "select", "socketserver", "webbrowser"}
PROCESSES = {"subprocess", "multiprocessing", "ctypes", "getpass", "signal", "tkinter", "turtle"}
OPENING = re.compile(r"\bopen\(|\burllib\.request\b|\bfrom urllib import request\b")


def packages_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def is_self_contained(row):
    source = f"{row['code_prompt']}{row['canonical_solution']}\n{row['test']}"
    allowed = {*sys.stdlib_module_names, "numpy"} - FILES - NETWORK - PROCESSES
    return allowed.issuperset(packages_in(source)) and not OPENING.search(source)


async def main(path):
    chosen = [row.fields for row in read_rows(path) if is_self_contained(row.fields)]
    tasks = [rows.task_from_row(row, index) for index, row in enumerate(chosen)]
    async with Sandbox() as sandbox:
        for same_process in (True, False):
            grader, passed = Grader(sandbox, Caps(), same_process=same_process), 0
            for task in tasks:
                [reference] = rows.references(task)
                [trial] = await grader.run(last_block(reference), task.answer.cases, task.answer.rules)
                passed += trial.verdict == "accepted"
                if trial.verdict != "accepted":
                    print(f"  {task.id}: {trial.verdict}: {trial.outcome.result[:200]!r}")
            print(f"same_process={same_process}: {passed} of {len(tasks)} pass")
            if same_process:
                report("share that passes in the same process", passed / len(tasks), at_least=0.95)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1])))
