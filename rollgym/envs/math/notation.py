"""Rewrites the many ways of typing an answer (Unicode, plain text, short LaTeX) as one dialect of LaTeX.

In that dialect an argument has braces or brackets, and the only spacing is a single space. There is no
`\\text`: each word that stood in one starts with the mark `TEXT`.
"""

import re
from functools import lru_cache, reduce
from itertools import accumulate
from unicodedata import lookup, normalize

from rollgym.envs.math.answers import balanced

TEXT = "`"
DOLLAR = "¤"
GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega"
)
LETTER = rf"(?:[a-zA-Z]|\\(?i:{GREEK}))"
_LONGEST = 1000
_DEEPEST = 20

# Each symbol, and then its command.
_COMMANDS = """πpi √sqrt ∛sqrt[3] ∜sqrt[4] ∞infty ±pm ∓mp ≤le ⩽le ≥ge ⩾ge ≠ne ≈approx ∈in ∀forall ∩cap
    \u222acup ∠angle ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil ∅{\\} \u00d7cdot ·cdot ⋅cdot ∙cdot \u2217cdot"""
_GREEK_NAMES = [(command.replace("lambda", "lamda"), command) for command in GREEK.split("|")]
_SYMBOLS = {
    **{entry[0]: f"\\{entry[1:]} " for entry in _COMMANDS.split()},
    **{lookup(f"GREEK SMALL LETTER {name}"): f"\\{command} " for name, command in _GREEK_NAMES},
    **{lookup(f"GREEK CAPITAL LETTER {name}"): f"\\{command.title()} " for name, command in _GREEK_NAMES},
    **{letter: f"\\mathbb{{{normalize('NFKC', letter)}}}" for letter in "\u2115\u2124\u211a\u211d"},
    **{number: f"({normalize('NFKC', number)})" for number in "①②③④⑤⑥⑦⑧⑨"},
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-"),
    **dict.fromkeys("\u200b\u2060\ufeff\u201c\u201d", ""),
    **dict(zip("÷\u2044\u2215\u2019\u2032º˚、。⟨⟩", "///''°°,.()", strict=True)),
}
_UNICODE = str.maketrans(_SYMBOLS)
_SCRIPT = re.compile("(?P<raised>[⁰¹²³⁴-⁹⁺⁻ⁿ]+)|(?P<lowered>[₀-₉]+)|[¼-¾⅐-⅞]")

# Each spelling, and then the commands that mean the same.
_SAME_COMMANDS = rf"""
    \frac dfrac tfrac cfrac nicefrac ; \binom dbinom tbinom ; \cdot times ast ; / div ; % %
    ; \le leq leqslant ; \ge geq geqslant ; \ne neq ; < lt ; > gt ; : colon ; | vert lvert rvert mid
    ; ( langle ; ) rangle ; \{{ lbrace ; \}} rbrace ; \{{\}} emptyset varnothing ; ... ldots dots cdots
    ; \phi varphi ; \epsilon varepsilon ; ° degree textdegree ; {DOLLAR} $ textdollar ; € euro ; £ pounds
"""
_SYNONYMS = {
    **{name: same.split()[0] for same in _SAME_COMMANDS.split(";") for name in same.split()[1:]},
    **dict.fromkeys(("quad", "qquad", "displaystyle", "textstyle", "rm", "bf", *" ,;:\n"), " "),
    **dict.fromkeys(("left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "bigg", "Bigg"), ""),
    **dict.fromkeys("()[]!", ""),
}
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)", re.S)
_BRACED = reduce(lambda inner, _: rf"\{{(?:[^{{}}]++|{inner})*+\}}", range(6), r"\{[^{}]*\}")
_FONT = re.compile(
    r"(?P<script>[_^]?)\\(?:(?P<text>text(?:bf|it|rm|sf|tt|normal|up)?|mbox|mathrm)|(?:text)?color\{\w+\}"
    rf"|math(?:bf|it|sf)|boldsymbol|bm|underline|operatorname|boxed|fbox)"
    rf"(?<![a-z](?=[a-z])) ?(?P<body>{_BRACED})?"
)
_NAMES = rf"(?:arc)?(?:sin|cos|tan|cot|csc)h?|ln|log|exp|sqrt|pi|{GREEK}"
_TOKEN = rf"\\(?!frac|sqrt)[a-zA-Z]+|{TEXT}[a-zA-Z]+|[^\\{{}}(\[ ]"
_TAKES_ONE = r"\\(?:overline|bar|dot|sqrt(?: ?\[[^\]]*\])?)(?<![a-z](?=[a-z]))|\\mathbb|\^|(?<!log)_"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\(\$\)", f"({DOLLAR})"),
        (r"[$~\s]+", " "),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\*\*|(?<=\})\.(?=[)\]])", ""),
        (r"<sup>([^<]*)</sup>", r"^{\1}"),
        (r"\*", r"\\cdot "),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\+/-", r"\\pm "),
        (rf"(?<![\\a-zA-Z]){TEXT}?({_NAMES}|sec(?=\())(?=x?(?![a-zA-Z]))", r"\\\1 "),
        (rf"(?<![\\a-zA-Z]){TEXT}?(?:[iI]nfinity|inf)\b", r"\\infty "),
        (r"(?:\{\})?\^ ?(?:\\circ|°|\{ ?(?:\\circ|°) ?\})", "°"),
        (rf"(?<=\d)(?:\^\{{ *{TEXT}?(?:st|nd|rd|th) *\}}|(?:\^? *{TEXT})?(?:st|nd|rd|th)\b)", ""),
        (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}|^([^{}]*)\\over(?![a-z])([^{}]*)$", r"\\frac{\1\3}{\2\4}"),
        (r"\{([^{}]*)\\choose([^{}]*)\}", r"\\binom{\1}{\2}"),
        (r"(?<=\d) ?\{:\} ?", ":"),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (rf"^ *(?i:{TEXT}?final )?{TEXT}?(?i:answer) ?: ?", ""),
        (r" +", " "),
        (r"(?<=[{(\[^_]) | (?=[{})\]^_,°%])", ""),
        # In \frac12 and \log_28 a digit is an argument. Nobody means that by 2^10 or √12.
        (rf"({_TAKES_ONE}) ?([+-]?\d+(?:\.\d+)?|-[a-zA-Z]|{_TOKEN})", r"\1{\2}"),
        (rf"(\\frac|\\binom|log_) ?({_TOKEN})", r"\1{\2}"),
        *[(rf"((?:\\frac|\\binom){_BRACED}) ?({_TOKEN})", r"\1{\2}")] * 3,
        (r"^(\([^&]*\))\^\{(?:T|\\top)\}$", r"\1"),
        (r"\\mathbb\{R\}(?= ?(?:\\setminus|-))", r"(-\\infty,\\infty)"),
        (r"([(\[][^,]+),([^,]+[)\]]) ?(?:\\setminus|-) ?\\\{([^,]+)\\\}", r"\1,\3)\\cup(\3,\2"),
        (r"\\textcircled\{(\d)\}", r"(\1)"),
    )
]
_SYSTEM = re.compile(r"(?:\\\{ ?|(?=\\begin\{cases))\\begin\{(cases|array)\}(?:\{l\})?([^&]*)\\end\{\1\}")
_THIN_COMMA = re.compile(r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_WRAPPED = re.compile(r'\\\((.*)\\\)|\\\[(.*)\\\]|"(.*)"|__(.*)__', re.S)


def bare(answer: str) -> str:
    """Without emphasis, dollar signs, the delimiters of a formula or a full stop."""
    return _unwrapped(answer.replace("\\$", "").replace("$", ""))


def readable(answer: str) -> str | None:
    """The answer in the one dialect. None if it can only be compared as text."""
    return _rewritten(answer) if len(answer) <= _LONGEST and balanced(answer) else None


@lru_cache(1024)
def _rewritten(answer: str) -> str | None:
    """Remembered, since a gold meets many answers and each is read several ways."""
    # Scripts come first, since NFKC would turn 2³ into 23.
    text = normalize("NFKC", _SCRIPT.sub(_from_script, answer).translate(_UNICODE)).translate(_UNICODE)
    text = _THIN_COMMA.sub("", _unwrapped(text).replace(TEXT, ""))
    text = _FONT.sub(_without_font, _COMMAND.sub(lambda command: _SYNONYMS.get(command[1], command[0]), text))
    text = _SYSTEM.sub(lambda system: system[2].strip().removesuffix("\\\\").replace("\\\\", ", "), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)
    depths = accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text))
    return _unwrapped(text) if len(text) <= 2 * _LONGEST and max(depths, default=0) <= _DEEPEST else None


def _unwrapped(answer: str) -> str:
    answer = re.sub(r"(?<![.\\])[.,;]$", "", answer.strip()).rstrip().strip("*").strip()
    wrapped = _WRAPPED.fullmatch(answer)
    return "".join(wrapped.groups("")).strip() if wrapped else answer


def _from_script(script: re.Match[str]) -> str:
    plain = normalize("NFKC", script[0]).replace("\u2044", "}{")
    command = {"raised": "^", "lowered": "_"}.get(script.lastgroup or "", "\\frac")
    return f"{command}{{{plain}}}"


def _without_font(command: re.Match[str]) -> str:
    """Unwraps `\\text{…}` and font commands, and marks the words that stood in text."""
    body = _FONT.sub(_without_font, (command["body"] or "")[1:-1])
    if command["text"]:
        body = re.sub(rf"(?<![\\a-zA-Z{TEXT}])(?=[a-zA-Z])", TEXT, body)
    return f"{command['script']}{{{body}}}" if command["script"] and body else f"{command['script']} {body} "
