"""Takes the words from around what an answer claims, where they add nothing: labels and quantifiers."""

import re

from rollgym.envs.math.notation import TEXT, readable
from rollgym.envs.math.questions import has_variable

# As in "The area is 5" and "A: 12, B: 18", but not the ratio A: B.
_LABEL = re.compile(
    rf"^{TEXT}?[Tt]he ((?:{TEXT}?[a-z]+ ){{1,4}}?){TEXT}?is "
    rf"|(?:^|(?<=[,;])) ?({TEXT}?(?:[A-Z](?=:[ \d])|[A-Za-z]{{3,}})): ?+(?![A-Za-z](?![a-z(])|\d+ ?:)"
)
# As in "for all x > 0", ", k ∈ Z" and "where c is a constant", at the end of an answer or of one of several.
_CLAUSE = re.compile(
    rf"(?<=\S)(?: ?(\()|,? ?(?=\\forall)|,? (?={TEXT}?(?:for|where|with) )| ?[,|] ?)"
    rf"(?P<words>(?:(?!{TEXT}?(?:and|or) )[{TEXT}\\]?(?<!\\(?=in|ge))[a-zA-Z]++ ?){{1,12}})"
    r"(?:\\in ?(?:\\mathbb\{)?(?P<set>[NZQR])\}?(?P<positive>[_^]\{(?:\+|> ?0|\\cdot)\})?"
    r"|(?P<bound>(?:\\ge|>) ?\d+))?"
    rf"(?(1)\))(?=$|\\\}}|(?:[,;]|,? ?{TEXT}?(?:and|or)) ?[a-z](?:\(| ?=))"
)
_QUANTIFIERS = frozenset(("forall", "all", "any", "each", "every", "some", "arbitrary"))
_FILLERS = frozenset(("for", "where", "with", "a", "an", "is", "of", "number", "value", "real", "constant"))
# How a question may name each domain that is narrower than the real numbers.
_DOMAINS = {
    "integer": r"integer|mathbb ?\{?[ZN]",
    "natural": r"(?:positive|negative) integer|natural|sequence|mathbb ?\{?(?:N|Z\}?[_^])",
    "rational": r"rational|mathbb ?\{?Q",
    "positive": r"positive|natural|sequence|mathbb ?\{?(?:N|[ZQR]\}?[_^])|\(0, ?\+?\\infty",
}
_SETS = {"Z": "integer", "N": "natural", "Q": "rational", "R": "real"}


def claim_of(answer: str, question: str) -> str | None:
    """In the dialect of `notation`, with `name =` for a label. None if it can only be compared as text."""
    text = readable(answer)
    text = text and _LABEL.sub(lambda label: f"{label[1] or label[2]} = ", text)
    return text and _CLAUSE.sub(lambda clause: "" if _adds_nothing(clause, question) else clause[0], text)


def _adds_nothing(clause: re.Match[str], question: str) -> bool:
    """Whether it only frees a parameter, or repeats the question's domain. "For odd n" does neither."""
    said = {re.sub("(?<=...)s$", "", word) for word in re.findall("[a-zA-Z]+", clause["words"])}
    said.update(filter(None, (_SETS.get(clause["set"]), clause["positive"] and "positive")))
    letters = {word for word in said - _FILLERS if len(word) == 1}
    domains, before = said - letters - _FILLERS - _QUANTIFIERS, clause.string[: clause.start()]
    bound = (clause["bound"] or "").replace(" ", "")
    is_quantified = bound or domains or said & {"real", "constant", *_QUANTIFIERS}
    if not (is_quantified and len(letters) == 1 and domains <= _DOMAINS.keys()):
        return False
    [letter] = letters
    if not re.search(letter, re.sub(rf"[\\{TEXT}][a-zA-Z]+", "", before)):
        return False
    if not (bound or re.search(rf"[a-zA-Z](?:\(|_\{{){letter}[)}}]", before)):
        if letter == "n" and has_variable(question, "n") and "\\pi" not in before:
            return "some" not in said and "rational" not in domains  # It is the question's own count.
        # The k of kπ is any integer, and the c of x + c any real number.
        is_whole = letter in "klmnt" or "\\pi" in before
        return "real" not in said and domains <= {"integer"} if is_whole else not domains
    if bound in (">0", "\\ge1"):
        domains.add("positive" if bound == ">0" else "natural")
    elif bound not in re.sub(r"\\geq(?:slant)?|≥", r"\\ge", question).replace(" ", ""):
        return False
    return "some" not in said and all(re.search(_DOMAINS[domain], question) for domain in domains)
