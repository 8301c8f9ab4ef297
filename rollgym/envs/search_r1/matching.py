"""Decides whether a short answer says what a gold one does.

SQuAD's rule deletes ASCII punctuation and every article. So it takes 25 for 2.5 and C# for C++, and it does
not take a curly apostrophe for a straight one. Here case, accents, widths and punctuation do not count, while
a number's point and sign and a name's symbols do.
"""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from rollgym.envs.search_r1.signs import CURRENCIES, SIGNS

_BOXED = re.compile(
    r"(?:(?:so|the|final|answer|is)[\s:,]+){0,6}(?:\\[(\[]|\$\$?)?\s*\\boxed\{(.*)\}\s*(?:\\[)\]]|\$\$?)?\.?",
    re.I | re.S,
)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3})(?P<body>[^*]+)\1(?![\w*])")
_MATH = (
    re.compile(r"^(\$\$?)(?P<body>(?:\\.|[^$\\])+)\1\.?$", re.S),
    # Within a text, only where it cannot be two prices, as in $5-$10.
    re.compile(r"(?<![\w$\\])\$(?!\s)(?P<body>(?:\\.|[^$\\])+)(?<![\s-])\$(?![\w$])"),
    re.compile(r"\\[(\[](?P<body>.+?)\\[)\]]", re.S),
)
_FONT = re.compile(
    r"(?:\\(?:text(?:[a-z]{2}|normal)?|math(?:rm|bf|it|sf|tt)|boldsymbol|bm|[mf]box|emph|underline)\s*\{"
    r"|\{\\(?:bf|rm|it)\b)(?P<body>[^{}]*)\}"
)
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|q?quad)\b|\\[ ;:]|(?<=\S)~")
_ESCAPE = re.compile(r"\\([%$&#,])|\{(,)\}")
# Once these are gone, a quotation mark after a digit means feet or inches.
_QUOTED = re.compile(r"""[“„](.*?)[”“]|(?<![\w'"])(?:"(.*?)"|'(.*?)')(?!\w)""", re.S)
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "æ": "ae", "œ": "oe", "\u0131": "i"}
_FOLDED = str.maketrans(
    {
        **_LETTERS,
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
        **dict.fromkeys("\u2018\u2019\u02bb\u02bc\u2032`", "'"),
        **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff\ufe0f", ""),
        "\u2044": "/",
        "\u266f": "#",
        "\u066a": "%",
        "\u0609": "‰",
    }
)
# NFKC would run these into their neighbours: 2³ would be 23, and 2½ would be 21/2.
_BEFORE_NFKC = str.maketrans(
    {**dict.fromkeys("™®©", " "), "\u00b4": "'", "\u00ba": "°", **{half: f" {half}" for half in "¼½¾⅓⅔⅛"}}
)
_POWER = re.compile(r"(?<=[0-9])(?=[⁰¹²³⁴-⁹⁻])")
# Only from Latin and Greek letters. In other scripts a mark makes another letter.
_ACCENTS = re.compile("(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+")
_IDEOGRAPH = "\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(
    r"(?P<code>\d+(?:\.\d+){2,})"
    rf"|(?P<sign>(?<![\w.%)'-])(?<![\d-] )-(?=[{''.join(sorted(CURRENCIES))}]?\.?\d))"
    r"|(?P<number>(?:[1-9]\d{0,2}(?:,\d\d){0,4}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"|(?P<kept>(?<=\d)[:/*](?=\d)|(?<=\d),(?=\d\d?\b)|(?<![\w.)])\.(?=[a-z])|(?<=\w)#|(?<=\b\w)\*(?!\w)"
    r"|(?:(?<=\b[a-z])|(?<=\b[a-z]{2})|(?<=\baaa))-(?=$|[.)])|[%‰‱@&]"
    r"""|(?<=\d)['"](?!\d{3})|(?<=\d)!)"""
    r"|(?P<rank>[#§](?= ?\d))"
    rf"|(?P<word>[{_IDEOGRAPH}]|[^\W\d_{_IDEOGRAPH}]+)"
    r"|(?P<other>\S)"
)
_INSIDE_A_WORD = re.compile(r"(?<=[^\W\d])[-./*_!](?=[^\W\d])")
_NEEDLESS = re.compile(r"^\+(?=\d)|^(?:option|choice) (?=\(?[a-j]\b)")
_MONTH = "(?P<month>january|february|march|april|may|june|july|august|september|october|november|december)"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
_YEAR = r"(?:,\s*|\s+)(?P<year>\d{4})\.?"
_DAY_FIRST = re.compile(rf"(?:the\s+)?{_DAY}\s+(?:of\s+)?{_MONTH}{_YEAR}")
_MONTH_FIRST = re.compile(rf"{_MONTH}\s+{_DAY}{_YEAR}")
_APOSTROPHE = re.compile(r"(?<=\w)'(?=[^\W\d])")
# The A of "A. Smith", "A-list", "A minor" and "A and B" is a letter.
_ARTICLE = re.compile(
    r"^\W*an?\s+(?!(?:major|minor|flat|sharp|positive|negative|plus|minus|levels?|and|or|[a-z])\b)(?=\w)"
)
_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_NUMBER_NAMES = {name: str(n) for n, name in enumerate(_SMALL)}
_NUMBER_NAMES |= {name: str(20 + 10 * n) for n, name in enumerate(_TENS)}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SYNONYMS = {"&": "and", "percent": "%"}
_PLAIN_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,20})?", re.A)
_LONGEST = 2000


def matches(answer: str, gold: str, signs: frozenset[str] = SIGNS) -> bool:
    """The answer may leave out the signs of the gold's numbers, or add one of `signs` where it has none."""
    if answer.strip() == gold.strip():
        return True
    if len(answer) > max(_LONGEST, 2 * len(gold)):
        return False
    ours, theirs = _fold(answer), _fold(gold)
    wanted = _readings(theirs)
    if not wanted:  # a gold of punctuation alone
        return ours.split() == theirs.split()
    return any(_same(first, second, signs) for first in _readings(ours) for second in wanted)


def canonical(answer: str) -> str:
    """One spelling for the answers that match each other, near enough for a vote."""
    readings = _readings(_fold(answer)) if len(answer) <= _LONGEST else []
    return " ".join(readings[0]) if readings else answer


def _fold(text: str) -> str:
    text = _without_markup(text.strip())
    if text.isascii():
        return text.lower().replace("`", "'").strip()
    text = unicodedata.normalize("NFKD", _POWER.sub("^", text.translate(_BEFORE_NFKC))).casefold()
    return unicodedata.normalize("NFC", _ACCENTS.sub("", text)).translate(_FOLDED).strip()


def _without_markup(text: str) -> str:
    """Without Markdown's emphasis, LaTeX's delimiters and fonts, and a box around the whole text."""
    text = plain = _EMPHASIS.sub(_body, text)
    if boxed := _BOXED.fullmatch(text):
        text = boxed[1]
    for markup in (*_MATH, _FONT, _FONT, _FONT):  # fonts may be nested
        text = markup.sub(_body, text)
    if text == plain:
        return text
    return _ESCAPE.sub(r"\1\2", _LAYOUT.sub(" ", text))


def _body(marked: re.Match[str]) -> str:
    # An A that is set apart is a letter, and must not be dropped as an article.
    is_letter = marked["body"].strip() == "A" and marked.string[marked.end() :].strip()[:1] not in "+-*"
    return "(A)" if is_letter else marked["body"]


@lru_cache(1024)
def _readings(text: str) -> list[list[str]]:
    """With and without a leading "a", and with a hyphen as a space and as nothing, and a date month first."""
    text = _QUOTED.sub(r" \1\2\3 ", _APOSTROPHE.sub("", text)).strip()
    text = _NEEDLESS.sub("", text.replace("''", '"').replace("”", '"'))
    starts = [_ARTICLE.sub("", text), text]
    if date := _DAY_FIRST.fullmatch(text) or _MONTH_FIRST.fullmatch(text):
        starts.insert(0, f"{date['month']} {date['day']} {date['year']}")
    spellings = dict.fromkeys(each for start in starts for each in (start, _INSIDE_A_WORD.sub("", start)))
    return [tokens for spelling in spellings if (tokens := _tokens(spelling))]


def _tokens(text: str) -> list[str]:
    tokens: list[str] = []
    previous = ""
    for match in _TOKEN.finditer(text):
        token = _SYNONYMS.get(match[0], match[0])
        if match["other"] and unicodedata.category(token)[0] not in "SM":
            continue
        if (token == "!" and len(tokens) > 1) or (match["rank"] and tokens):
            continue  # in a name or a sentence, these are punctuation
        if match["number"]:
            # After a name, 3.10 is a version and not 3.1.
            is_version = previous.isalpha() and previous not in (
                "about",
                "around",
                "approximately",
                "to",
                "and",
            )
            tokens.append(_number(token, keep_zeros=is_version))
        elif token in _SCALES and tokens and _PLAIN_NUMBER.fullmatch(tokens[-1]):
            tokens[-1] = _number(f"{Decimal(f'{tokens[-1]}e{_SCALES[token]}'):f}", keep_zeros=False)
        elif previous in _TENS and token in _SMALL[1:10]:
            tokens[-1] = tokens[-1][0] + _NUMBER_NAMES[token]
        else:
            tokens.append(_NUMBER_NAMES.get(token, token))
        previous = token
    without_the = [token for token in tokens if token != "the"]
    return _join_initials(without_the or tokens)


def _number(text: str, keep_zeros: bool) -> str:
    whole, _, places = text.replace(",", "").partition(".")
    if not keep_zeros or not places.strip("0"):
        places = places.rstrip("0")
    # The 05 of a date is 5, but 007 and 02134 are names.
    if len(whole) <= 2:
        whole = str(int(whole or 0))
    return f"{whole}.{places}" if places else whole


def _join_initials(tokens: list[str]) -> list[str]:
    """J. K. Rowling is JK Rowling."""
    joined: list[str] = []
    in_initials = False
    for token in tokens:
        is_initial = len(token) == 1 and token.isascii() and token.isalpha()
        if is_initial and in_initials:
            joined[-1] += token
        else:
            joined.append(token)
        in_initials = is_initial
    return joined


def _same(answer: list[str], gold: list[str], signs: frozenset[str]) -> bool:
    if answer == gold:
        return True
    if not any(token[0].isdigit() for token in gold):
        return False
    if answer == [token for token in gold if token not in SIGNS or token in answer]:
        return True
    return any(gold == [token for token in answer if token != sign] for sign in signs.intersection(answer))
