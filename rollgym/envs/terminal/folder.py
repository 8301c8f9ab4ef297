"""A task's folder: its instruction, its settings, its tests and its solution."""

import os
import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path

from rollgym.core.seeds import short_digest
from rollgym.data.paths import TASK_FILE, read_text
from rollgym.envs.terminal.config import TaskConfig, parse_config
from rollgym.errors import InputError
from rollgym.sandboxes.archives import File, Files, folder_digest, read_folder, walk

TEST_SCRIPT, SOLVE_SCRIPT = "tests/test.sh", "solution/solve.sh"
_PARTS = ("environment", "tests", "solution")
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
# Comments that mark a benchmark's text, so that it can be kept out of training data.
_CANARIES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*", re.IGNORECASE)


class Unsupported(InputError):
    """A sound task that needs what rollgym cannot give it."""


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    config: TaskConfig
    instruction: str
    #: Of all that decides how the task is played and graded.
    digest: str

    @classmethod
    def read(cls, path: Path) -> "TaskFolder":
        # Not `resolve`, since a link to a task gives it its name.
        path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100
        try:
            if not os.path.isfile(path / TASK_FILE):  # noqa: PTH113  (pathlib raises for a long text)
                raise InputError(f"{str(path)!r:.200} is no task folder, since it has no {TASK_FILE}")
            _refuse_outside_links(path)
            settings = read_text(path / TASK_FILE)
            config = parse_config(settings)
            if needs := config.unsupported() + _unsupported_files(path):
                raise Unsupported(
                    f"the task {path.name} needs {' and '.join(needs)}, which rollgym cannot give it"
                )
            instruction = _CANARIES.sub("", re.sub("\r\n?", "\n", read_text(path / "instruction.md")))
            digests = [folder_digest(path / part) for part in _PARTS if (path / part).is_dir()]
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None
        if not instruction.strip():
            raise InputError(f"{path / 'instruction.md'} is empty")
        return cls(path, config, instruction, short_digest(ascii([config, *digests]).encode()))

    @property
    def prompt(self) -> str:
        if skills := self.config.environment.skills_dir:
            note = f"Each folder in {skills} is a skill. Its SKILL.md says what it is for."
            return f"{self.instruction.rstrip()}\n\n{note}"
        return self.instruction

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def files(self, part: str) -> dict[str, File]:
        """Those of `tests` or `solution`, as they stand in a container."""
        if not (self.path / part).is_dir():
            return {}
        return {name: runnable(name, file) for name, file in read_folder(self.path / part, part).items()}


def runnable(name: str, file: File) -> File:
    """A script would not start as Windows saves it, or without the permission."""
    if file.content is None or not name.endswith(".sh"):
        return file
    content = file.content.removeprefix(BOM_UTF8)
    if content.partition(b"\n")[0].endswith(b"\r"):
        content = content.replace(b"\r\n", b"\n")
    return File(content, mode=0o755 if name in (TEST_SCRIPT, SOLVE_SCRIPT) else file.mode)


def script_in(tests: Files) -> str:
    """The text of test.sh. Empty if it is not among these files."""
    return (tests.get(TEST_SCRIPT, File()).content or b"").decode(errors="replace")


def _refuse_outside_links(folder: Path) -> None:
    """These are read on the host. Any other link is copied as a link."""
    read = (TASK_FILE, "instruction.md", *_PARTS, "environment/Dockerfile", "tests/Dockerfile")
    for name in read:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{folder / name} is a link that leaves the task's folder; put the file itself there"
            )


def _unsupported_files(folder: Path) -> list[str]:
    needs = []
    if any((folder / part / name).exists() for part in ("environment", "tests") for name in _COMPOSE):
        needs.append("Docker Compose")
    uploaded = [folder / part for part in ("tests", "solution") if (folder / part).is_dir()]
    if any(path.name == ".harborignore" for part in uploaded for path in walk(part)):
        needs.append("a .harborignore")
    return needs
