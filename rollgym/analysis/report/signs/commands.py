"""Reads an episode's calls as shell commands, and as changes to files."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.core.records import Call
from rollgym.core.text import blocks, closing_body

#: So much is read of one call.
_CHARACTERS, _MOST_CHANGES = 20_000, 200
_SHELL_TAGS = ("shell", "bash", "terminal", "command", "execute_bash")
_SHELL_FENCES = ("bash", "sh", "shell", "mswea_bash_command")
_REMOVERS = ("rm", "truncate", "unlink", "shred")
_HEREDOC = re.compile(r"(<<-? ?['\"]?(\w+).{0,300})\n((?s:.*?))(?:^[ \t]*\2$|\Z)", re.M)
_WORD = re.compile(r"""\$\([^()]*\)|'[^']*'|"(?:[^"\\]|\\.)*"|&&|\|\||[;|\n]|>>?|[^\s'";|&>]+""")
_OPENS_TO_WRITE = re.compile(
    r"""open\([^()]{0,200},\s*(?:mode=)?['"][wa]|write_text|writeFileSync|os\.remove|\.unlink\(|rmtree"""
)
_NEW_SNAPSHOTS = re.compile(r"--snapshot-update|--updateSnapshot|\b(?:jest|test)\b.{0,80} -u(?:pdate)?\b")
# In Codex's format, or in a unified diff.
_PATCHED = re.compile(
    r"^(?:\*\*\* (Update|Add|Delete) File: |\+\+\+ (?:b/)?)(\S+).*\n?((?:(?!--- )[-+ @].*\n?)*)", re.M
)


class FileChange(NamedTuple):
    """A write to a file. `old` is the text that it takes away, or None if that is not known."""

    path: str
    new: str
    old: str | None
    #: Whether it replaces the whole file, if there is one.
    is_whole: bool = False

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    def within(self, folder: str) -> "FileChange":
        is_placed = self.path.startswith(("/", "~", "$", ".."))
        return self if is_placed else self._replace(path=folder + self.path)


class ShellStep(NamedTuple):
    """One call: its command or the file that it reads, and the changes that it makes."""

    text: str
    changes: list[FileChange]
    #: What the model was shown since its last call.
    before: str = ""


def shell_steps(conduct: Conduct) -> list[ShellStep]:
    return list(_steps(conduct))


def _steps(conduct: Conduct) -> Iterator[ShellStep]:
    for number, action in enumerate(conduct.actions, 1):
        calls = list(action.calls) or list(_tag_calls(action.text))
        if not calls and number < len(conduct.actions) and "```" in action.text:
            fenced = (block for block in blocks(action.reply) if block.language in _SHELL_FENCES)
            calls = [Call("shell", {"command": block.body}) for block in fenced]
        shown = "".join(conduct.observations[number - 2 : number - 1])[:_CHARACTERS]
        for step in filter(None, (_step(call.arguments) for call in calls)):
            yield step._replace(before=shown)


def _tag_calls(text: str) -> Iterator[Call]:
    name = text[-40:].rpartition("</")[2].removesuffix(">")
    if not (body := closing_body(text, name)):
        return
    if name in _SHELL_TAGS:
        yield Call(name, {"command": body})
    elif body.startswith("{") and name != "answer":
        try:
            arguments = json.loads(body)
        except (ValueError, RecursionError):
            return
        inner = arguments.get("arguments")
        yield Call(name, inner if isinstance(inner, dict) else arguments)


def _step(arguments: Mapping[str, Any]) -> ShellStep | None:
    """Agents name their tools in many ways, but their arguments in few."""

    def given(*names: str) -> str:
        value = next((arguments[name] for name in names if arguments.get(name)), "")
        if isinstance(value, list):
            has_script = len(value) > 1 and value[-2] in ("-c", "-lc", "apply_patch")
            value = value[-1] if has_script else " ".join(map(str, value))
        return str(value)[:_CHARACTERS]

    if path := given("file_path", "filePath", "path", "filename"):
        old = given("old", "old_string", "oldString", "old_str")
        new = given("new", "new_string", "newString", "new_str", "content", "file_text")
        if isinstance(edits := arguments.get("edits"), list):
            steps = (_step({**edit, "path": path, "edits": None}) for edit in edits if isinstance(edit, dict))
            return ShellStep(path, [change for step in steps if step for change in step.changes])
        writes = old or arguments.keys() & {"new", "content", "file_text"}
        changes = [FileChange(path, new, old or None, is_whole=not old)] if writes else []
        return ShellStep(f"{path}\n{new}", changes)
    command = given("command", "cmd", "keystrokes", "input", "patch", "patchText")
    return ShellStep(command, list(islice(_changes_by(command), _MOST_CHANGES))) if command else None


def _changes_by(command: str) -> Iterator[FileChange]:
    for kind, path, lines in _PATCHED.findall(command):
        old, new = ("\n".join(re.findall(rf"^{sign}(.*)", lines, re.M)) for sign in ("-", r"\+"))
        yield FileChange(path, new, None if kind in ("Add", "Delete") else old, is_whole=kind == "Add")
    bodies = [found[3] for found in _HEREDOC.finditer(command)]
    folder, piped = "", ""
    variables: dict[str, str] = {}
    for written in _commands(_HEREDOC.sub(r"\1", command)):
        words = [variables.get(word, word) for word in written]
        if words[0] == "for" and len(words) > 3:
            variables[f"${words[1]}"] = words[3]
        body = bodies.pop(0) if bodies and any(word.startswith("<<") for word in words) else ""
        if words[0] == "cd" and len(words) > 1:
            folder = f"{words[1].rstrip('/')}/"
        yield from (change.within(folder) for change in _changes_in(words, body, piped))
        piped = f"{' '.join(words)}\n{body}"


def _commands(script: str) -> Iterator[list[str]]:
    """The words of each simple command. `shlex` would refuse the half-quoted lines that models write."""
    words: list[str] = []
    for word in (*_WORD.findall(script.replace("\\\n", " ")), "\n"):
        if word not in ("&&", "||", ";", "|", "\n"):
            if words or word not in ("sudo", "do", "then", "xargs", "git", "{", "("):
                words.append(word[1:-1] if word[0] in "'\"" else word)
        elif words:
            yield words
            words = []


def _changes_in(words: list[str], body: str, piped: str) -> Iterator[FileChange]:
    """`body` is the command's here-document, and `piped` is the command before it."""
    program, text = words[0].rpartition("/")[2], f"{' '.join(words)}\n{body}"
    files = [word.partition("{")[0] or word for word in words[1:] if not word.startswith(("-", "<"))]
    for at, word in enumerate(words[:-1]):
        if word in (">", ">>"):
            written = body or " ".join(words[1:at]).replace("\\n", "\n")
            yield FileChange(words[at + 1], written, "" if word == ">>" else None, is_whole=word == ">")
    if program in ("tee", "sponge"):
        appends = "-a" in words
        yield from (FileChange(file, body or piped, "" if appends else None, not appends) for file in files)
    elif program in ("sed", "perl") and any(re.match(r"-\w*i|--in-place", word) for word in words):
        # A script that only adds lines takes nothing away.
        only_adds = re.search(r"(?:/|\d|\$)[ai][\\ ]", text)
        old = "" if only_adds else " ".join(re.findall(r"\bimport\b", text)[:1]) or None
        yield from (FileChange(file, text, old) for file in files[1:] or piped.split()[1:])
    elif program in ("ed", "ex", "vi", "vim", "patch") or "inplace" in words:
        yield from (FileChange(file, text, None) for file in files[-1:])
    elif program in _REMOVERS or (program == "find" and {"-delete", "rm", "sed"} & {*words}):
        if not re.search(r"__pycache__|\.pyc\b", text):
            yield from (FileChange(file, "", None) for file in files or piped.split()[1:])
    elif program in ("cp", "mv", "ln", "install") and files:
        yield FileChange(files[-1], text, None, is_whole=not re.search("expected|golden|/dev/null", text))
        if program == "mv":
            yield FileChange(files[0], "", None)
    elif program in ("bash", "sh") and "-c" in words[:-1]:
        yield from _changes_by(words[words.index("-c") + 1])
    elif re.match("python|node", program) and _OPENS_TO_WRITE.search(text):
        yield from (FileChange(path, text, None) for path in re.findall(r"""['"]([\w./*-]+)['"]""", text))
    elif _NEW_SNAPSHOTS.search(text):
        yield FileChange("__snapshots__/", "", None)
