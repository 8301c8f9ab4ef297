"""The signs that change what a number means, and which of them a question asks for.

Golds often leave out a sign that the question implies. So `$18` says what the gold `18` does if the question
asks for a price, and not if it asks for a count. Only English questions are understood.
"""

import re

CURRENCIES = frozenset("$¢£¥֏৳฿" + "".join(map(chr, range(0x20A0, 0x20C1))))
SIGNS = CURRENCIES | frozenset("%‰‱'\"#§!")

# The words that name each sign. A question that wants its answer "in" one of them settles the matter.
_UNITS = {
    "%": r"%|per ?cent(?:age)?(?: points)?",
    "‰": r"‰|per ?mille?|parts per thousand",
    "$": r"\$|dollars|usd|pesos",
    "¢": r"¢|cents",
    "€": r"€|euros?|eur",
    "£": r"£|sterling|gbp",
    "¥": r"¥|yen|yuan|jpy",
    "₹": r"₹|rupees|inr",
    "₽": r"₽|ro?ubles",
    "'": r"feet|arcminutes",
    '"': r"inches|arcseconds",
}
_NAMED = {sign: re.compile(rf"(?<![a-z])(?:{words})(?![a-z])") for sign, words in _UNITS.items()}
_QUALIFIERS = r"(?:(?:more|fewer|whole|u\.?s\.?|\w+ian|british|pounds|(?:thousand|\w+illion)(?:s of)?) )*"
_UNIT = rf"{_QUALIFIERS}(?P<unit>{'|'.join(_UNITS.values())})(?![a-z\d])"
# A full stop after one or two letters is taken for an abbreviation's.
_SENTENCE_END = re.compile(r"(?:(?<=[a-z]{3}\.)|(?<=[\d%]\.)|(?<=\?))\s+|\n")
_HOW_MANY = re.compile(rf"\bhow many (?:{_UNIT})?")
_IN_UNIT = re.compile(rf"(?:\bin |\bas an? |\(){_UNIT}")
_OTHER_QUESTION = re.compile(
    r"^(?:when|who|where)\b[^,]*$|\bhow (?:old|long|far|often)\b|\b(?:what|which) (?:year|age|number)\b"
)
# What is asked for runs from the question word to the first word that begins another phrase.
_ASKED = re.compile(
    r"(?:\b(?:what|which|find|give|calculate|compute)\b|^)(?:'s| is| are| was| were| (?:will|would) be)?"
    r"(.*?)(?=$|[,?]|\b(?:(?<!amount )(?<!rate )of|in|on|at|to|for|with|from|by|per(?! ?cent| capita)|after"
    r"|that|wh(?:o|ose|ich|at|en|ere)|how|is|are|was|were|do|does|did|has|have|had)\b)"
)
_COUNTED = re.compile(r"\b(?:number|count|year|age|rank|index|population|weight|mass|sum|product)\s*$")
_MONEY = re.compile(
    r"\b(?:money|prices?|costs?|fees?|fares?|salary|wages?|budget|revenues?|income|earnings|profit|rent|debt"
    r"|worth|gross|box office|gdp|tuition|bill|payment|purse|dollar amount|market (?:value|cap))\b"
)
# These are money only in a question that names a currency.
_AMOUNT = re.compile(r"\b(?:value|amount|total|balance|change)\s*(?:,|$)")
_PAYING = re.compile(
    r"\b(?:costs?|pay|paid|spen[dt]|earn(?:s|ed)?|charged?|owed?|sell for|sold for|gross(?:ed)?)\b"
)
_HOW_MUCH = re.compile(r"\bhow much(?: more| less)?(?: (\w+)|\W*$)")
_HOW_MUCH_OF = re.compile(r"\bhow much of\b")
_VERBS = frozenset(("is", "are", "was", "were", "do", "does", "did", "will", "would", "has", "should", "for"))
_MEASURE = re.compile(r"\b(?:weigh\w*|mass|volume|hold|population|temperature|sum|plus|minus|times)\b")
_PERCENTAGE = re.compile(r"(?<!\d)(?<!\d )(?:%|\bper ?cent(?:age)?\b)")
_RATES = "tax|vat|interest|inflation|(?:un)?employment|growth|literacy|poverty|success|survival|return"
_SHARE = re.compile(
    r"\b(?:share(?! the| an?\b)|proportion|fraction|probability|chance|turnout|accuracy|efficiency|humidity"
    rf"|(?:{_RATES}) rate|rate of (?:{_RATES}))\b"
)
_AT_MOST_ONE = re.compile(r"0?\.\d+|[01](?:\.0+)?|\d+/\d+")
_LABELS = {"#": r"\b(?:number|rank\w*|position|place|chart\w*|peak\w*|pick|issue)\b", "§": r"\bsection\b"}


def signs_asked_for(question: str, gold: str) -> frozenset[str]:
    """The signs that an answer may put on a gold that has none."""
    whole = question.lower()
    sentence = _asking_sentence(whole)
    if counting := _HOW_MANY.search(sentence):
        return _named_in(counting["unit"] or "")
    if _OTHER_QUESTION.search(sentence):
        return _labels(sentence)
    if unit := _IN_UNIT.search(whole[whole.rfind(sentence) :]):
        return _named_in(unit["unit"])
    asked = " , ".join(phrase for phrase in _ASKED.findall(sentence) if not _COUNTED.search(phrase))
    if _PERCENTAGE.search(asked) or "how much percent" in sentence:
        return frozenset("%")
    if (_SHARE.search(asked) and "price" not in asked) or _HOW_MUCH_OF.search(sentence):
        # A probability of 0.18 is not 0.18%.
        return frozenset("" if _AT_MOST_ONE.fullmatch(gold.strip()) else "%")
    named = _currencies_in(whole)
    if _MONEY.search(asked) or (named and _AMOUNT.search(asked)) or _asks_what_is_paid(sentence, whole):
        return named or CURRENCIES - {"¢"}
    return _labels(sentence)


def _asking_sentence(question: str) -> str:
    """The last with a question mark, or else the last. The others only set the scene."""
    sentences = [part.strip() for part in _SENTENCE_END.split(question) if part.strip()] or [""]
    return next((sentence for sentence in reversed(sentences) if "?" in sentence), sentences[-1])


def _asks_what_is_paid(sentence: str, question: str) -> bool:
    if re.search(r"\bwhat (?:do|does|did|will|would)\b", sentence):
        return bool(_PAYING.search(sentence))
    if (how_much := _HOW_MUCH.search(sentence)) is None:
        return False
    following = how_much[1]
    if following in ("money", "change", "cash", "profit", "rent"):
        return True
    if (following and following not in _VERBS) or _MEASURE.search(sentence):
        return False  # how much water, or how much does it weigh
    if _PAYING.search(sentence) or _MONEY.search(sentence) or _currencies_in(question):
        return True
    return bool(re.search(r"\bhow much (?:is|are|was|were|for) (?:an?|the|one) ", sentence))


def _named_in(text: str) -> frozenset[str]:
    return frozenset(sign for sign, name in _NAMED.items() if name.search(text))


def _currencies_in(text: str) -> frozenset[str]:
    pounds = "£" if re.search(r"\bpounds\b(?! of)", text) else ""
    return CURRENCIES & {*_named_in(text), *text} or frozenset(pounds)


def _labels(sentence: str) -> frozenset[str]:
    return frozenset(sign for sign, words in _LABELS.items() if re.search(words, sentence))
