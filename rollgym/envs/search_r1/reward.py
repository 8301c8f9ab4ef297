"""SQuAD's comparison of an answer with a gold one, for the metrics and the paper preset."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = string.punctuation.encode()
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def _bare(text: str) -> str:
    # Deleting from bytes is many times faster than str.translate, and this runs on every passage.
    return text.lower().encode(errors="replace").translate(None, _PUNCTUATION).decode()


def words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation and articles."""
    return _ARTICLES.sub(" ", _bare(text)).split()


def _pair(answer: str, gold: str) -> tuple[list[str], list[str]]:
    # A gold answer such as "A+" or "The The" normalises to nothing, which any junk would equal.
    gold_words = words(gold)
    return (words(answer), gold_words) if gold_words else (answer.lower().split(), gold.lower().split())


def exact_match(answer: str, gold: str) -> bool:
    ours, theirs = _pair(answer, gold)
    return ours == theirs


def f1(answer: str, gold: str) -> float:
    ours, theirs = _pair(answer, gold)
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))


def mentions(passage: str, golds: Sequence[str]) -> bool:
    """Whether a gold answer stands in the passage as whole words."""
    bare = _bare(passage)
    for gold in map(words, golds):
        if (
            gold
            and all(word in bare for word in gold)
            and f" {' '.join(gold)} " in f" {' '.join(words(bare))} "
        ):
            return True
    return False
