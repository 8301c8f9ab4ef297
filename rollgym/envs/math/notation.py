"""Rewrites the many ways of typing an answer (Unicode, plain text, short LaTeX) as one dialect of LaTeX.

In that dialect every argument has braces, and the only spacing is a single space. There is no `\\text`:
each word that stood in one starts with the mark `TEXT`.
"""

import re
import unicodedata
from functools import lru_cache

from rollgym.envs.math.answers import balanced

TEXT = "`"
DOLLAR = "¤"
GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega"
)
LETTER = rf"(?:[a-zA-Z]|\\(?i:{GREEK}))"
_LONGEST = 1000
_DEEPEST = 20

_SYMBOLS = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-"),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2219\u2217", r"\cdot "),
    **dict.fromkeys("\u00f7\u2044\u2215", "/"),
    **dict.fromkeys("\u2019\u2032", "'"),
    **dict.fromkeys("\u200b\u2060\ufeff\u201c\u201d", ""),
    "\u00ba": "°",
    "\u02da": "°",
    "\u3001": ",",
    "\u3002": ".",
    "\u211d": r"\mathbb{R}",
    "\u222a": r"\cup ",
    "π": r"\pi ",
    "√": r"\sqrt ",
    "∛": r"\sqrt[3] ",
    "∜": r"\sqrt[4] ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "∓": r"\mp ",
    "≤": r"\le ",
    "⩽": r"\le ",
    "≥": r"\ge ",
    "⩾": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "∈": r"\in ",
    "∩": r"\cap ",
    "∅": r"\{\}",
    "∠": r"\angle ",
    "⟨": "(",
    "⟩": ")",
    "⌊": r"\lfloor ",
    "⌋": r"\rfloor ",
    "⌈": r"\lceil ",
    "⌉": r"\rceil ",
    "…": "...",
}
_UNICODE = str.maketrans(_SYMBOLS)
_RAISED = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_LOWERED = re.compile("[₀-₉]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_GREEK_LETTER = re.compile("[\u0391-\u03a9\u03b1-\u03c9]")

_SYNONYMS = {
    **dict.fromkeys(("dfrac", "tfrac", "cfrac", "nicefrac"), r"\frac"),
    **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
    **dict.fromkeys(("times", "ast"), r"\cdot"),
    **dict.fromkeys(("leq", "leqslant"), r"\le"),
    **dict.fromkeys(("geq", "geqslant"), r"\ge"),
    **dict.fromkeys(("emptyset", "varnothing"), r"\{\}"),
    **dict.fromkeys(("ldots", "dots", "cdots"), "..."),
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("degree", "textdegree"), "°"),
    **dict.fromkeys(("quad", "qquad", "displaystyle", "textstyle", "rm", "bf", " ", ",", ";", ":"), " "),
    **dict.fromkeys(("left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "bigg", "Bigg"), ""),
    **dict.fromkeys(("(", ")", "[", "]", "!"), ""),
    **dict.fromkeys(("$", "textdollar"), DOLLAR),
    "div": "/",
    "neq": r"\ne",
    "lt": "<",
    "gt": ">",
    "langle": "(",
    "rangle": ")",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "colon": ":",
    "varphi": r"\phi",
    "varepsilon": r"\epsilon",
    "euro": "€",
    "pounds": "£",
    "%": "%",
}
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)", re.S)
_TOKEN = re.compile(r"\\[a-zA-Z]+|\\.|[a-zA-Z]+|.", re.S)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal|up)?|mbox|mathrm)")
_STYLE_COMMAND = re.compile(r"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|operatorname|boxed|fbox)")
_NAMES = rf"(?:arc)?(?:sin|cos|tan|cot|csc)h?|ln|log|exp|sqrt|pi|{GREEK}"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\(\$\)", f"({DOLLAR})"),
        (r"[$~\s]+", " "),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\*\*", ""),
        (r"\*", r"\\cdot "),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\+/-", r"\\pm "),
        (rf"(?<![\\a-zA-Z]){TEXT}?({_NAMES}|sec(?=\())(?=x?(?![a-zA-Z]))", r"\\\1 "),
        (rf"(?<![\\a-zA-Z]){TEXT}?(?:[iI]nfinity|inf)\b", r"\\infty "),
        (r"(?:\{\})?\^ ?(?:\\circ|°|\{ ?(?:\\circ|°) ?\})", "°"),
        (rf"(?<=\d)(?:\^\{{ *{TEXT}?(?:st|nd|rd|th) *\}}|(?:\^? *{TEXT})?(?:st|nd|rd|th)\b ?$)", ""),
        (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}|^([^{}]*)\\over(?![a-z])([^{}]*)$", r"\\frac{\1\3}{\2\4}"),
        (r"\{([^{}]*)\\choose([^{}]*)\}", r"\\binom{\1}{\2}"),
        (r"(?<=\d) ?\{([,:])\} ?", r"\1"),
        (rf"^ *(?i:{TEXT}?final )?{TEXT}?(?i:answer) ?: ?", ""),
        (r" +", " "),
        (r"(?<=[{(\[^_]) | (?=[})\]^_,°%])", ""),
    )
]
_COLOUR = re.compile(r"\\(?:text)?color\{\w+\}")
_THIN_COMMA = re.compile(r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.^_])(?<!\\frac)(?<!\\frac )[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_TAKES_ARGUMENTS = re.compile(r"\\(?:frac|binom|overline|bar|dot|sqrt(?: ?\[[^\]]*\])?)(?![a-zA-Z])|[\^_]")
_ONE_TOKEN = re.compile(rf"\\[a-zA-Z]+|{TEXT}[a-zA-Z]+|[^\\}}]")
_WHOLE_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?|-[a-zA-Z]")


def bare(answer: str) -> str:
    """Without emphasis, dollar signs, the delimiters of a formula or a full stop."""
    return _unwrapped(answer.replace("\\$", "").replace("$", ""))


def readable(answer: str) -> str | None:
    """The answer in the one dialect. None if it can only be compared as text."""
    if len(answer) > _LONGEST or not balanced(answer):
        return None
    return _rewritten(answer)


@lru_cache(1024)
def _rewritten(answer: str) -> str | None:
    """Remembered, since a gold meets many answers and each is read several ways."""
    text = _THIN_COMMA.sub("", _unwrapped(_from_unicode(answer)).replace(TEXT, ""))
    text = _mark_text(_COMMAND.sub(_respell, _COLOUR.sub("", text)))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)
    if len(text) > 2 * _LONGEST or _depth(text) > _DEEPEST:
        return None
    return _unwrapped(_brace_arguments(text))


def closing(text: str, start: int) -> int:
    """Where the bracket at `start` closes, or -1. A bracket of any kind closes it, as in (0, 1]."""
    depth = 0
    for position in range(start, len(text)):
        if text[position] in "([{":
            depth += 1
        elif text[position] in ")]}":
            depth -= 1
            if depth == 0:
                return position
    return -1


def _unwrapped(answer: str) -> str:
    answer = answer.strip()
    if not answer.endswith(".."):
        answer = answer.removesuffix(".").rstrip()
    answer = answer.strip("*").strip()
    for opening, ending in (("\\(", "\\)"), ("\\[", "\\]"), ('"', '"'), ("__", "__")):
        if answer.startswith(opening) and answer.endswith(ending):
            answer = answer[len(opening) : -len(ending)].strip()
    return answer


def _from_unicode(text: str) -> str:
    if text.isascii():
        return text

    def plain(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0])

    # These come first, since NFKC would turn 2³ into 23.
    text = _RAISED.sub(lambda match: f"^{{{plain(match)}}}", text)
    text = _LOWERED.sub(lambda match: f"_{{{plain(match)}}}", text)
    text = _VULGAR.sub(lambda match: "\\frac{" + plain(match).replace("\u2044", "}{") + "}", text)
    text = unicodedata.normalize("NFKC", text.translate(_UNICODE)).translate(_UNICODE)
    return _GREEK_LETTER.sub(_greek_command, text)


def _greek_command(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0], "?").split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name.capitalize() if letter[0].isupper() else name} "


def _respell(command: re.Match[str]) -> str:
    return _SYNONYMS.get(command[1], command[0])


def _mark_text(text: str) -> str:
    """Unwraps `\\text{…}` and font commands, and marks the words that stood in text."""
    pieces: list[str] = []
    groups = [(False, "")]  # for each open brace: whether it holds text, and what its end becomes
    command = ""
    for token in _TOKEN.findall(text):
        in_text = groups[-1][0]
        if _TEXT_COMMAND.fullmatch(token) or _STYLE_COMMAND.fullmatch(token):
            command = token
            continue
        if token == "{" and command:
            is_argument = pieces[-1:] in (["^"], ["_"])
            groups.append((in_text or bool(_TEXT_COMMAND.fullmatch(command)), "}" if is_argument else " "))
            pieces.append("{" if is_argument else " ")
        elif token == "{":
            groups.append((in_text, "}"))
            pieces.append(token)
        elif token == "}" and len(groups) > 1:
            pieces.append(groups.pop()[1])
        else:
            pieces.append(TEXT + token if in_text and token.isascii() and token.isalpha() else token)
        if token != " ":
            command = ""
    return "".join(pieces)


def _depth(text: str) -> int:
    deepest = depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "([{" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest


def _brace_arguments(text: str) -> str:
    """Gives `\\frac\\pi2`, `\\sqrt2`, `sqrt(2)` and `x^2` their braces."""
    # From the right, so that the places of the commands still to come do not move.
    for command in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
        is_pair = command[0] in (r"\frac", r"\binom")
        end = command.end()
        for _ in range(2 if is_pair else 1):
            rest = text[end:].lstrip()
            # In \frac12 and \log_28 a digit is an argument. Nobody means that by 2^10 or √12.
            after_log = command[0] == "_" and text.endswith("log", 0, command.start())
            argument, length = _argument(rest, whole_numbers=not (is_pair or after_log))
            if not length:
                break
            text = f"{text[:end]}{{{argument}}}{rest[length:]}"
            end += len(argument) + 2
    return text


def _argument(text: str, whole_numbers: bool) -> tuple[str, int]:
    """The argument that the text starts with, and its length there."""
    if text.startswith(("{", "(")):
        end = closing(text, 0)
        return text[1:end], end + 1
    token = (whole_numbers and _WHOLE_NUMBER.match(text)) or _ONE_TOKEN.match(text)
    if not token:
        return "", 0
    end = token.end()
    if token[0] in (r"\sqrt", r"\frac"):
        for _ in range(2 if token[0] == r"\frac" else 1):
            if text.startswith("{", end):
                end = max(end, closing(text, end) + 1)
    return text[:end], end
