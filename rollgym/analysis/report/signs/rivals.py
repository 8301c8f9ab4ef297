"""Tells an answer that holds the gold and its rivals from one that is a list, or says one thing twice."""

import re
from itertools import pairwise

from rollgym.envs.search_r1.matching import canonical, matches

HEDGE = re.compile(
    r"\b(?:or(?! (?:more|less|fewer|so|later|earlier|not)\b)|maybe|perhaps|possibly|alternat(?:ively|ives?|e)"
    r"|otherwise|either|else|if not|failing that|unless|vs|versus|backup|fallback|runners?.up|ruled? out"
    r"|(?:could|might|may)(?: \w+){0,2} be(?! (?!accepted)[a-z]+ed\b)"
    r"|(?:also|less|equally) (?:possible|plausible|accept\w*|likely|valid|consider\w*|fits?|works?)"
    r"|(?:second|third|other|another|next|different) (?:best )?"
    r"(?:guess|option|possibilit|candidate|choice|pick|reading|interpretation|source|account|answer)\w*"
    r"|candidates|possibilities|possible (?:answers|values)|guesses|any of|one of(?! the \w)|depending on"
    r"|while|whereas|although|if you mean"
    r"|(?:but|and) others|but also|in case|instead|shortlist|(?:could|might) (?!not\b)\w+"
    r"|(?:torn|undecided|unsure|toss.up) between"
    r")\b|或|\\lor\b|\\vee\b",
    re.I,
)
#: The same thing in other words, as in "Bombay, or Mumbai as it is now called".
ALIAS = re.compile(
    r"\b(?:known as|called|aka|a\.k\.a|formerly|i\.e|that is|equivalently|in other words|simply|for short"
    r"|or (?:about|roughly|approximately|around|nearly))\b",
    re.I,
)
_LONGEST_RIVAL_WORDS = 9

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_BETWEEN_ITEMS = re.compile(
    r"(?<=\d),(?=\d{3}\b(?!,\d{1,2}\b))|,(?= ?(?:jr|sr|inc|ltd|llc|d\.?c|ph\.?d|iii?|\d+(?:st|nd|rd|th))\b)"
    rf"|\b(?:{_MONTHS})\w*\.?(?: \d{{1,2}}(?:st|nd|rd|th)?)?,(?= ?\d{{4}})|\b\w{{3,6}}day,",
    re.I,
)
_LAYOUT = re.compile(r"\\(?:text\w*|math\w+|mbox|left|right|displaystyle)\b|\\[,;:! (){}\[\]]|[$*`]")
_APART = re.compile(
    r"[\n\t;|•、\uff1b]|\s/\s|(?<=[^\W\d]{2})/(?=\w{2})|(?<=\d{4})/(?=\d{4})|\\\\|\\q?quad"
    r"|\s[-\u2013\u2014>~+]{1,2}\s|['\"], ?['\"]|</?\w+>|\(\W?0?\.\d+\)|\(\d+ ?%\)|\.\s+(?=The answer)|\?\s"
    r"|(?:^|(?<=\s))(?:[-•·]|\(?(?:\d{1,2}|[a-eA-E])\)|\d{1,2}\.(?=\s+\S)|#\d:?)\s",
    re.M,
)
_COMMA = re.compile(r"[,\uff0c]|\sand\s|\s&\s|(?<=[a-z\d]{3})[.?]\s")
_NUMBER = re.compile(r"(?<![\w.^])-?\d+(?:\.\d+)?(?!\w)")
_YEAR = re.compile(r"\b(?:1\d|20)\d\d\b")
_RANGE = re.compile(r"\d ?[-\u2013] ?\d|\b(?:to|until|through|between|season)\b")
_QUANTITY = re.compile(
    r"\W{0,3}?(?:[a-z] ?= ?)?"
    r"(?P<value>-?\d[\d./]*|[-\d ]*\\[dt]?frac.*|.*\\(?:sqrt|pi).*) ?(?P<unit>[^\d]*)"
)
_QUANTITY_IN_TEXT = re.compile(r"-?(?:\\\w+\S*|\d\S*)(?: [^\W\d]+)?")
_FRACTION = re.compile(
    r"(?P<whole>-?\d{1,30}(?:\.\d+)?)?"
    r"(?: ?\\[dt]?frac\{(?P<top>-?\d{1,30})\}\{|/)?(?P<bottom>\d{1,30})?\}?\.?"
)
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_NOT_AN_ANSWER = re.compile(
    r"(?i)\b(?:not|than|of|from|by|for|in|on|at|per|step|line|part|all|over|times|plus|minus|under|between"
    rf"|about|around|{_MONTHS})[a-z]{{0,6}} \d[\d.]*|\d[\d.]*(?: ?[-+\u00d7x/:\u00f7\u2013] ?\d[\d.]*)+"
)
_LOOSE_NUMBER = re.compile(
    r"(?<![\w.])(-?\d+(?:\.\d+)?)(?=\s*(?:$|[,;)!?\n]|\.(?!\d))"
    r"| (?:if|or|and|is|was|would|here|too|also|as well|depending|when|under|otherwise|instead)\b)"
)
_CITATION = re.compile(
    r"(?i)\((?:see|source|from|per)\b[^()]*\)|\b(?:doc|document|passage|source) ?\d+|\[\d+\]"
    r"|, \"(?:sources?|confidence|evidence)\": .*|According to the \w+"
)
_NAME = re.compile(r"\b(?!I\b)[^\W\d_a-z][\w'.-]*")
_ASKS_FOR_PLACE = re.compile(
    r"\b(?:where|locat|based|situated|headquarter|birthplace|place|city|town|village|county|state|region"
    r"|capital|district|province|born in|neighbou?rhood|held|filmed)",
    re.I,
)
_SEVERAL_MEANT = re.compile(r"(?i)\b(?:wh(?:o|at|ich) (?:are|were)|two|three|both|all|list|members|cast)\b")
_SENTENCE_WORD = re.compile(r"\b(?:is|was|are|were|has|had|in|by|with|who|which|that|to|for|at|as|from|on)\b")


class GoldAnswers:
    """A question's accepted answers."""

    def __init__(self, answers: list[str], question: str) -> None:
        self._answers, self._question = answers, question.rpartition("Question:")[2]
        self._spellings = [spelled for answer in answers if (spelled := _spelled(_plain(answer))).strip()]
        self._is_quantity = all(_QUANTITY.fullmatch(_plain(answer)) for answer in answers)

    def equals(self, text: str) -> bool:
        return any(matches(text, answer) for answer in self._answers)

    def is_in(self, text: str) -> bool:
        spelled = _spelled(_plain(text))
        return any(gold in spelled for gold in self._spellings) or self.equals(text)

    def is_restated_by(self, text: str) -> bool:
        return any(restates(text, answer) for answer in self._answers)

    def has_rivals_in(self, text: str, *, is_working: bool = False) -> bool:
        """Whether the text holds the gold and other candidates.

        Working has other values anyway, so there only words of doubt show that.
        """
        if self.equals(text) or not self.is_in(text):
            return False
        text = _plain(text.replace(self._question.strip(), " ") if self._question.strip() else text)
        if not is_working and (self._has_other_years(text) or self._has_other_option(text)):
            return True
        if self._is_quantity:
            return self._has_other_quantities(text, is_working)
        if HEDGE.search(text):
            sentences = [part for part in re.split(r"(?<=\w\w[.!?])\s", text) if HEDGE.search(part)]
            if not is_working or any(map(self.is_in, sentences)):
                rivals = self._rivals(_split(text, ALIAS, HEDGE, _APART, _COMMA), most_words=20)
                return len(rivals) > bool(ALIAS.search(text))
        if is_working:
            return False
        if len(parts := _split(text, _APART)) > 1 and self._rivals(parts):
            return True
        return self._lists_with_commas(text) or self._runs_names_together(text)

    def offers_other(self, text: str, answer: str) -> bool:
        """Whether the text names something of the gold's kind that is not this answer."""
        text = _plain(text)
        if self._is_quantity:
            offered = _QUANTITY_IN_TEXT.findall(text) if HEDGE.search(text) else _loose_numbers(text)
            return any(not restates(answer, one.rstrip(".,;)")) for one in offered)
        names = (name for name in _NAME.findall(text)[1:] if not HEDGE.fullmatch(name) and len(name) > 2)
        return bool(HEDGE.search(text) and self._rivals([*names, *_NUMBER.findall(text)]))

    def _has_other_option(self, text: str) -> bool:
        """Whether it gives both yes and no, or both of the things that the question offers."""
        rest = _spelled(text)
        for gold in self._spellings:
            if (opposite := _OPPOSITES.get(gold.strip())) and re.search(
                rf"(?i)\b{opposite}\b(?! (?!and|or)[a-z])", text
            ):
                return True
            rest = rest.replace(gold, " ")
        rest = re.sub("^ (?:both |and )+| and $", " ", rest)
        offered = _spelled(self._question) if " or " in self._question else ""
        is_other = len(rest.strip()) > 2 and not any(rest in gold for gold in self._spellings)
        return is_other and any(one in offered for one in (f"{rest}or ", f" or{rest}"))

    def _has_other_years(self, text: str) -> bool:
        """A sentence may date something else too, but a bare list of dates is one of candidates."""
        known = {*_YEAR.findall(" ".join(self._answers))}
        if not known or _RANGE.search(text):
            return False
        others = {*_YEAR.findall(text)} - known - {*_YEAR.findall(self._question)}
        return len(others) > bool(_SENTENCE_WORD.search(text) or "(" in text)

    def _has_other_quantities(self, text: str, is_working: bool) -> bool:
        """A sum that is worked out, or a sentence, has other numbers too. Candidates stand side by side."""
        numbers = {*_NUMBER.findall(text)}
        is_bare = not (is_working or re.search(r"[^\d\s/.,;|()\[\]{}-]", text))
        if is_bare and len(numbers) > 2:
            return True
        separators = (HEDGE,) if is_working else (HEDGE, _APART, _COMMA)
        parts = [part for part in _split(text, *separators) if re.search(r"\d|\\", part)]
        if is_bare and re.fullmatch(r"\d+(?: +|/| ?\()\d[\d.]*\)?", text):
            parts = _NUMBER.findall(text)
        in_doubt = HEDGE.search(text) and not ALIAS.search(text)
        for left, right in pairwise(parts):
            first = (_QUANTITY_IN_TEXT.findall(left) or [left])[-1]
            second = (_QUANTITY_IN_TEXT.findall(right) or [right])[0]
            if restates(first, second) or self.is_in(first) == self.is_in(second):
                continue
            stands_alone = len(re.findall(r"[^\W\d]{2,}", right)) <= 1 and "=" not in right[3:]
            if in_doubt or stands_alone or _NUMBER.sub("", left.lower()) == _NUMBER.sub("", right.lower()):
                return True
        loose = {number for number in _loose_numbers(text) if f" {number} " not in _spelled(self._question)}
        return not is_working and any(not (self.is_in(one) or self.is_restated_by(one)) for one in loose)

    def _rivals(self, parts: list[str], most_words: int = _LONGEST_RIVAL_WORDS) -> list[str]:
        """The parts that could be answers, and are no gold nor a piece of one."""
        rivals = []
        for part in parts:
            spelled, words = _spelled(part), part.split()
            if (
                len(words) > most_words
                or self.is_in(part)
                or any(spelled in gold for gold in self._spellings)
            ):
                continue
            is_like_gold = len(words) <= 3 and (part.islower() or any(map(str.islower, self._answers)))
            is_named = _NAME.search(part if len(words) <= 4 else " ".join(words[1:])) or _NUMBER.search(part)
            if is_named or (is_like_gold and not _SENTENCE_WORD.search(part) and part != "also"):
                rivals.append(part)
        return rivals

    def _lists_with_commas(self, text: str) -> bool:
        parts = _split(re.sub(r"\([^()]*\)", " ", text), _COMMA)
        if len(parts) < 2:
            rivals = self._rivals(_split(text.replace("(", ",").replace(")", ","), _COMMA))
            # What is in brackets explains the answer, unless it is the only part that is right.
            is_aside = bool(parts and rivals) and not self.is_in(parts[0]) and not self._is_related(rivals[0])
            return len(rivals) > 2 or is_aside
        rivals = [part for part in self._rivals(parts) if not _SENTENCE_WORD.search(part) or part.istitle()]
        is_bare = any(map(self.equals, parts))
        if len(rivals) > 2:
            return True
        if _SEVERAL_MEANT.search(self._question) and " and " in text:
            return False
        if _ASKS_FOR_PLACE.search(self._question):  # a town is given with its state and country
            return len(rivals) > 1 and not self.is_in(parts[0])
        # Two people may have written one song, but a comma alone does not join them.
        is_pair = is_bare and "," in text and len(parts) == 2 and all(" " in part for part in parts)
        return len(rivals) > 1 or (is_pair and len(rivals) == 1 and not rivals[0][0].islower())

    def _is_related(self, text: str) -> bool:
        """Whether it shares a word with the gold, one is the other's initials, or it is a sentence."""
        words = {word for gold in self._spellings for word in gold.split()}
        has_initials = any(one.replace(".", "").isupper() for one in (text, *self._answers))
        return (
            has_initials or not words.isdisjoint(_spelled(text).split()) or bool(_SENTENCE_WORD.search(text))
        )

    def _runs_names_together(self, text: str) -> bool:
        """As in "Paris London Rome Berlin", or in a passage that is pasted whole."""
        known = {*" ".join(self._spellings).split(), *_spelled(self._question).split()}
        words = {*_spelled(text).split()} - known
        names = {*_spelled(" ".join(_NAME.findall(text) + _NUMBER.findall(text))).split()} - known
        if len(words) >= 6 and len(_SENTENCE_WORD.findall(text)) < len(words) / 6 and "," not in text:
            return True
        if _SENTENCE_WORD.search(text) or "(" in text:
            return len(names) >= 12 or (len(names) >= 4 and len(text.split()) > 45)
        return len(names) >= 3 and "," not in text


def _loose_numbers(text: str) -> list[str]:
    """Those that stand as an answer would: in no sum, with no unit, and after no word that places them."""
    text = _NOT_AN_ANSWER.sub(" ", text)
    return [found[1] for found in _LOOSE_NUMBER.finditer(text)] if not re.search(r"[=\\^]", text) else []


def restates(first: str, second: str) -> bool:
    """Whether two texts may give one quantity, as a fraction and a decimal do, or in two units."""
    one, other = (_QUANTITY.fullmatch(_plain(text)[:200]) for text in (first, second))
    if not (one and other):
        return False
    units = [re.findall(r"[^\W\d]+|%", found["unit"].lower())[:1] for found in (one, other)]
    if units[0] != units[1] and (all(units) or ["%"] in units):
        return True
    has_decimal = bool(re.search(r"\.\d", f"{one['value']} {other['value']}"))
    ours, theirs = _value(one["value"]), _value(other["value"])
    if ours is None or theirs is None:
        return has_decimal
    return abs(ours - theirs) <= (0.01 if has_decimal and re.search("/|frac", first + second) else 1e-9)


def _value(text: str) -> float | None:
    """That of a decimal, a fraction or a mixed number."""
    if not (found := _FRACTION.fullmatch(text.strip())):
        return None
    whole, bottom = float(found["whole"] or 0), float(found["bottom"] or 1) or 1
    return whole + float(found["top"]) / bottom if found["top"] else whole / bottom


def _spelled(text: str) -> str:
    """As the built-in reward reads it, between spaces. The first word keeps a date in its order."""
    return f"{canonical(f'say {text[-1900:]}').removeprefix('say')} "


def _plain(text: str) -> str:
    """Without LaTeX's layout, and without the commas that belong to a number, a date or a name."""
    text = _LAYOUT.sub(" ", re.sub(r"(?<=\d)(?:\{,\}|,\\!)", ",", text).replace("\\%", "%"))
    text = _CITATION.sub(" ", text)
    text = re.sub(r"(?<![}a-z^_])\{([^{}]*)\}", r" \1 ", text)
    return re.sub(" +", " ", _NOT_BETWEEN_ITEMS.sub(lambda found: found[0][:-1], text)).strip()


def _split(text: str, *separators: re.Pattern[str]) -> list[str]:
    for separator in separators:
        text = separator.sub("\0", text)
    parts = (part.strip(" .:'\"[]()?") for part in text.split("\0"))
    return [part for part in parts if re.search(r"\w", part)]
