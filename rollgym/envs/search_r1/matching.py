"""Decides whether a short answer says what a gold one does.

SQuAD's rule deletes ASCII punctuation and every article. So it takes 25 for 2.5 and C# for C++, and it does
not take a curly apostrophe for a straight one. Here case, accents, widths and punctuation do not count, while
a number's point and sign and a name's symbols do.
"""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

_BOXED = re.compile(
    r"(?:(?:so|the|final|answer|is)[\s:,]+){0,6}(?:\\[(\[]|\$\$?)?\s*\\boxed\{(.*)\}\s*(?:\\[)\]]|\$\$?)?\.?",
    re.I | re.S,
)
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]{0,2}|mathrm)\{([^{}]*)\}")
_EMPHASIS = re.compile(r"(\*{1,3})([^*]+)\1\.?")
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "æ": "ae", "œ": "oe", "\u0131": "i"}
_FOLDED = str.maketrans(
    {
        **_LETTERS,
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
        **dict.fromkeys("\u2018\u2019\u02bb\u02bc\u2032`", "'"),
        **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff\ufe0f", ""),
        "\u2044": "/",
        "\u266f": "#",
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
    r"|(?P<sign>(?<![\w.%)'-])(?<![\d-] )-(?=[$€£¥]?\.?\d))"
    r"|(?P<number>(?:[1-9]\d{0,2}(?:,\d\d){0,4}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"|(?P<kept>(?<=\d)[:/*](?=\d)|(?<=\d),(?=\d\d?\b)|(?<![\w.)])\.(?=[a-z])|(?<=\w)#|(?<=\b\w)\*(?!\w)"
    r"|(?:(?<=\b[a-z])|(?<=\b[a-z]{2})|(?<=\baaa))-(?=$|[.)])|[%@&])"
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
_UNITS = frozenset("%$€£¥₹")
_PLAIN_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,20})?", re.A)
_LONGEST = 2000


def matches(answer: str, gold: str) -> bool:
    if answer.strip() == gold.strip():
        return True
    if len(answer) > max(_LONGEST, 2 * len(gold)):
        return False
    ours, theirs = _fold(answer), _fold(gold)
    wanted = _readings(theirs)
    if not wanted:  # a gold of punctuation alone
        return ours.split() == theirs.split()
    return any(_same(first, second) for first in _readings(ours) for second in wanted)


def canonical(answer: str) -> str:
    """One spelling for the answers that match each other, near enough for a vote."""
    readings = _readings(_fold(answer)) if len(answer) <= _LONGEST else []
    return " ".join(readings[0]) if readings else answer


def _fold(text: str) -> str:
    text = text.strip()
    if boxed := _BOXED.fullmatch(text):
        text = re.sub(r"\\([ %$&#,])|~", lambda escape: escape[1] or " ", _LATEX_TEXT.sub(r"\1", boxed[1]))
        text = text.replace("{,}", ",")
    if emphasised := _EMPHASIS.fullmatch(text):
        text = emphasised[2]
    if text.isascii():
        return text.lower().replace("`", "'").strip()
    text = unicodedata.normalize("NFKD", _POWER.sub("^", text.translate(_BEFORE_NFKC))).casefold()
    return unicodedata.normalize("NFC", _ACCENTS.sub("", text)).translate(_FOLDED).strip()


@lru_cache(1024)
def _readings(text: str) -> list[list[str]]:
    """With and without a leading "a", and with a hyphen as a space and as nothing, and a date month first."""
    text = _NEEDLESS.sub("", _APOSTROPHE.sub("", text))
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


def _same(first: list[str], second: list[str]) -> bool:
    """One side may leave out the currency or the percent sign of a number."""
    if first == second:
        return True
    for plain, marked in ((first, second), (second, first)):
        has_number = any(token[0].isdigit() for token in plain)
        if has_number and plain == [token for token in marked if token not in _UNITS]:
            return True
    return False
