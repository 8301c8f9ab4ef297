"""Finds the final answer in a response or a worked solution, in time linear in its length."""

import re
from functools import cache

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_BARE = re.compile(r"[^\s$]*")
_EMPHASIS = "*_` \t\r\n"
_INSTRUCTION = (
    r"\b(?:line|form|format|after|end|finish|conclude|write|put|give|output|with"
    r"|use|using|as|by|reply|respond)\b"
)
_ASKS_FOR = {
    # An "Answer:" on the prompt's last line only hands the turn to the model.
    "Answer:": re.compile(
        rf"{_INSTRUCTION}[^?]{{0,120}}?(?!(?<=\n)answer:\s*\Z)\banswer\**:(?!\s*\\boxed)", re.I
    ),
    # Four hashes at the start of a line and before a word are a Markdown heading.
    "####": re.compile(rf"{_INSTRUCTION}[^?]{{0,120}}?(?:[^#\n]####(?!#)|\n#### ?[<\[{{$\d])", re.I),
}
_LEAD_IN = r"(?:(?:so|thus|hence|therefore|the|my|our|final|correct),?[ *_]{1,4}){0,4}"
_LABEL = re.compile(rf"{_LEAD_IN}answer[*_]*(?::|$)", re.I | re.M)
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")


def last_answer(text: str, line_prefix: str | None = None) -> str | None:
    """Whichever comes last: a box, an answer tag, or a line that starts with `line_prefix`.

    If that one is not closed there is no answer, since the model had moved on from the earlier ones.
    """
    box = _last_end(_BOX, text)
    tag = text.rfind("<answer>")
    line = _last_end(_line_start(line_prefix), text) if line_prefix else -1
    if max(box, tag, line) < 0:
        return None
    if box > max(tag, line):
        answer = _boxed(text, box)
    elif tag >= line:
        body, closed, _ = text[tag + len("<answer>") :].partition("</answer>")
        answer = body if closed else ""
    else:
        answer = _rest_of_line(text[line:])
    return answer.strip() or None


def line_answer(text: str, prefix: str) -> str | None:
    """The answer on the last line with this prefix. A heading or a sentence gives way to a later box."""
    start = _last_end(_line_start(prefix), text)
    line = _rest_of_line(text[start:]) if start >= 0 else ""
    if line and not _PROSE.search(line) and not _BOX.search(line):
        return line
    return last_answer(text, prefix)


def asked_line(prompt: str) -> str | None:
    """The prefix of the answer line that a prompt asks for, as DAPO-Math's and verl's GSM8K rows do."""
    return next((prefix for prefix, request in _ASKS_FOR.items() if request.search(prompt)), None)


def boxes(text: str) -> list[str]:
    """What the boxes hold, in order."""
    found = []
    position = 0
    while box := _BOX.search(text, position):
        body = _boxed(text, box.end())
        if not body:
            if not text.startswith("{}", box.end()):
                break  # An unclosed box holds the rest of the text.
        elif body.strip():
            found.append(body.strip())
        position = box.end() + len(body)
    return found


def balanced(answer: str) -> bool:
    return len(_boxed(f"{{{answer} }}", 0)) == len(answer) + 1


def _last_end(pattern: re.Pattern[str], text: str) -> int:
    return max((match.end() for match in pattern.finditer(text)), default=-1)


@cache
def _line_start(prefix: str) -> re.Pattern[str]:
    """Matches up to the end of the prefix, through any Markdown around it."""
    name = prefix.strip().removesuffix(":")
    if set(name) == {"#"}:
        return re.compile(rf"(?<!#){name}(?!#)")
    colon = r"[*_]{0,3} ?[:\uff1a]" if prefix.strip().endswith(":") else ""
    markdown = r"(?:[^\w\n]|_){0,12}(?:\\text(?:bf)?\{)?"
    if len(name) > 1 and name[0].isalpha():
        return re.compile(rf"(?:^|[.!] ){markdown}{_LEAD_IN}{re.escape(name)}{colon}", re.I | re.M)
    # With the prefix "A:", the line "A:B = 1:2" is a ratio.
    no_ratio = r"(?![A-Za-z]| ?[A-Z] ?[:=])" if name.isalpha() and colon else ""
    return re.compile(rf"^{markdown}{re.escape(name or prefix)}{colon}{no_ratio}", re.M)


def _rest_of_line(text: str) -> str:
    """After a prefix that stands alone, as a heading does, the answer is the next paragraph."""
    text = text.lstrip(" \t*_`}")
    if label := _LABEL.match(text):
        text = text[label.end() :]
    line, _, below = text.partition("\n")
    if not line.strip(_EMPHASIS):
        line = below.strip().partition("\n\n")[0]
    return line.strip(_EMPHASIS)


def _boxed(text: str, start: int) -> str:
    if not text.startswith("{", start):
        return next(_BARE.finditer(text, start))[0]
    depth = 0
    for match in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return text[start + 1 : match.start()]
    return ""
