"""Refuses a row whose solution is to be in another language than Python.

A `language` column may name the solution's language, the statement's, or that of a reference solution.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rollgym.data.columns import ID, find, pick, plain, plain_name, to_name, unpack
from rollgym.errors import InputError

_EITHER_KIND = ("language", "lang", "languages", "target_language", "target_lang")
_PROGRAMMING_ONLY = (
    *("programming_language", "programminglanguage", "programming_languages", "programming_lang"),
    *("program_language", "prog_lang", "code_language", "code_lang", "coding_language", "lang_cluster"),
    "allowed_languages",
)
_PYTHON = re.compile(r"(?<![a-z])(?:(?:c|i|micro)?python|pypy|py)(?![a-z])")
_UNSTATED = frozenset(("", "any", "all", "none", "null", "nan", "n/a", "unknown", "unknown_language"))
_CODE_CONTESTS = {"0": "unknown", "1": "python", "2": "cpp", "3": "python3", "4": "java"}
_NATURAL = frozenset(
    """af am ar az be bg bn bs ca cn cs cy da de el en eo es et eu fa fi fr ga gl gu ha he hi hr hu hy id ig
    is it ja jp jv ka kk km kn ko kr ku ky la lo lt lv mk ml mn mr ms mt my nb ne nl nn no pa pl ps pt ro ru
    si sk sl so sq sr sv sw ta te tg th tl tr uk ur uz vi xh yo zh zu ara ben ces chi cmn deu eng fas fil fra
    fre ger hin ind ita jpn kor nld pol por rus spa swa swe tha tur ukr vie zho afrikaans amharic arabic
    armenian basque bengali bulgarian cantonese catalan chinese croatian czech danish deutsch dutch english
    estonian farsi filipino finnish french georgian german greek gujarati hebrew hindi hungarian indonesian
    italian italiano japanese kannada kazakh korean latvian lithuanian malay malayalam mandarin marathi nepali
    norwegian persian polish polski portuguese punjabi romanian russian serbian slovak slovenian spanish
    swahili swedish tagalog tamil telugu thai turkish ukrainian urdu uzbek vietnamese welsh yoruba
    multilingual""".split()  # noqa: SIM905
)
# MultiPL-E's C#, OCaml and Perl, which are also Czech, Malayalam and Polish.
_AMBIGUOUS = ("cs", "ml", "pl")
_OTHERS = (
    r"(?:c\+\+|cpp|c#|c-?sharp|c|java|javascript|js|typescript|go|golang|rust|kotlin|scala|swift|ruby|php"
    r"|perl|haskell|ocaml|lua|julia|pascal|bash|shell|sql) ?\d*(?![\w+#])"
)
# HumanEval-X says it only in the id, as in CPP/0.
_IN_ID = re.compile(rf"(?!c/)({_OTHERS})/\d+", re.I)
_ASKS_FOR_OTHER = re.compile(
    rf"(?:```|\bprogramming language:? |\b(?:program|solution|implementation|code|solve (?:it|this)(?: \w+)?)"
    rf"(?: written)? (?:in|using) ){_OTHERS}|(?:^|\n)(?:in|using|use) {_OTHERS}"
    rf"|(?<![\w$]){_OTHERS} (?:program|solution|implementation|code)\b",
    re.I,
)


class OtherLanguage(NamedTuple):
    """A column that names a programming language other than Python."""

    column: str
    name: str

    def refusal(self) -> InputError:
        return InputError(
            f"`{self.column}` gives the language {self.name!r:.40}, but only Python can be run. "
            "Leave out such rows; or, if this one is to be solved in Python, remove or rename the column"
        )


def other_language(row: Mapping[str, Any], *, likely_natural: bool = False) -> OtherLanguage | None:
    """What the row's own columns say. With `likely_natural`, `pl` is Polish and not Perl."""
    for key, cell in row.items():
        name = plain_name(key)
        if name not in _EITHER_KIND + _PROGRAMMING_ONLY:
            continue
        values = list(_names_in(cell))
        if any(_PYTHON.search(value) or value in _UNSTATED for value in values):
            continue
        for value in values:
            is_natural = _is_natural(value) and (likely_natural or value not in _AMBIGUOUS)
            if not (is_natural and name in _EITHER_KIND):
                return OtherLanguage(key, value)
    if in_id := _IN_ID.fullmatch(to_name(pick(row, ID, ""))):
        return OtherLanguage(str(find(row, ID)), in_id[1])
    return None


def asks_for_other_language(prompt: str) -> bool:
    return _ASKS_FOR_OTHER.search(prompt) is not None


def _names_in(cell: Any) -> Iterator[str]:
    cell = unpack(plain(cell))
    for item in cell if isinstance(cell, list | tuple) else [cell]:
        name = to_name(item).lower()
        yield _CODE_CONTESTS.get(name, name)


def _is_natural(name: str) -> bool:
    """As in en, zh-CN, eng_Latn, Simplified Chinese and 中文."""
    if not name.isascii():
        return not re.search(r"[+#♯]|^c\W*[语語言]", name)
    tag = re.fullmatch(r"([a-z]{2,3})(?:[-_](?:[a-z]{2}|[a-z]{4}|\d{3}))*", name)
    words = [tag[1]] if tag else re.findall(r"[a-z]{4,}", name)
    return not _NATURAL.isdisjoint(words)
