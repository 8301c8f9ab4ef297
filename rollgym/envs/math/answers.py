"""Finds the final answer in a response or a worked solution, in time linear in its length."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_BARE = re.compile(r"[^\s$]*")


def last_answer(text: str, line_prefix: str | None = None) -> str | None:
    """Whichever comes last: a box, an answer tag, or a line that starts with `line_prefix`.

    If that one is not closed there is no answer, since the model had moved on from the earlier ones.
    """
    box = max((match.end() for match in _BOX.finditer(text)), default=-1)
    tag = text.rfind("<answer>")
    line = f"\n{text}".rfind(f"\n{line_prefix}") if line_prefix else -1
    if max(box, tag, line) < 0:
        return None
    if box > max(tag, line):
        answer = _boxed(text, box)
    elif tag > line:
        body, closed, _ = text[tag + len("<answer>") :].partition("</answer>")
        answer = body if closed else ""
    else:
        answer = text[line + len(line_prefix or "") :].partition("\n")[0]
    return answer.strip() or None


def _boxed(text: str, start: int) -> str:
    if not text.startswith("{", start):
        return next(_BARE.finditer(text, start))[0]
    depth = 0
    for match in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return text[start + 1 : match.start()]
    return ""


def balanced(answer: str) -> bool:
    depth = 0
    for match in _BRACE.finditer(answer):
        if (depth := depth + {"{": 1, "}": -1}.get(match[0], 0)) < 0:
            return False
    return depth == 0
