"""Recognises what a spreadsheet writes into its table by itself: error values, and rows of totals."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from rollgym.data.columns.answers import answer_column
from rollgym.data.columns.cells import is_blank, unpack
from rollgym.data.columns.choices import option_columns
from rollgym.data.columns.names import (
    AROUND_QUESTION,
    CHOICE_GOLD,
    CONTEXT,
    INPUT,
    OPTIONS,
    PROMPT,
    QUESTION,
    find,
    find_each,
    pick,
)
from rollgym.errors import InputError

# In every language, most are in capitals and end in ! or ?. The others are listed.
_ERROR = re.compile(
    r"""\#[¡¿]?[^\W\d][\w/.\ ]{1,24}[!?]
    | \#(?: N/[ADB] | N\.?[VD] | I/T | Н/Д | Δ/Υ | YOK | HIÁNYZIK | NEDOSTUPNÝ | NENÍ_K_DISPOZICI
          | GETTING_DATA | DIV/0 | REF | VALUE | ERROR )
    | (?:Err|Fehler|Erreur|Errore|Erro|Fout)\ ?:[57]\d\d
    | \#{5,}""",  # noqa: RUF001
    re.VERBOSE,
)
#: To such a question, an error value may be the right answer.
_ABOUT_SPREADSHEETS = re.compile(
    r"(?i:\bexcel\b|spreadsheet|google sheets|libreoffice|lookup\b)|=[A-Z]+\d*[(/]"
)
#: What Excel makes of 1/2, in English and in German.
_AS_DATE = re.compile(r"(?:\d\d?-|\d\d\. )(?:Jan|Feb|M[aä]r|Mrz|Apr|Jun|Jul|Aug|Sep|O[ck]t|Nov|De[cz])")
_ABOUT_DATES = re.compile(r"when|da(?:te|y)|month|wann|datum|tag", re.I)
_TOTAL = re.compile(
    r"""(?:(?:grand|sub)[ -]?)?
    (?: totals? | sum | average | mean | count | summe | gesamt(?:summe|ergebnis)? | zwischensumme | ergebnis
      | insgesamt | mittelwert | anzahl | somme | total\ général | total\ general | total\ geral | sous-total
      | moyenne | suma | soma | totale(?:\ complessivo)? | (?:eind)?totaal | summa | totalt | razem | celkem
      | toplam | итого | всего | общий\ итог | 合计 | 总计 | 小计 | 合計 | 総計 | 總計 | 小計 | 합계 | 총계 )
    (?:\ ?\([^()]*\))? \ ?[:.\uff1a]?
    | \w+\ (?-i:Total)""",
    re.I | re.VERBOSE,
)
_FIGURE = re.compile(r"[-+$€£]?\ ?\d[\d.,'\s]*[%€]?|=[A-Z]+\(.*\)")
_PARTS = (*PROMPT, *QUESTION, *AROUND_QUESTION, *OPTIONS, *CHOICE_GOLD, "solution")
#: No error value or label of totals is longer, and no cell that lists a few of them.
_LONGEST_LABEL, _LONGEST_LIST = 40, 1000
_MOST_ITEMS = 20


def refuse_spreadsheet_debris(row: Mapping[str, Any]) -> None:
    question, answer = pick(row, QUESTION + PROMPT), answer_column(row)
    for key, text in _texts_of_task(row, answer):
        if _is_error(text.strip()) and not _ABOUT_SPREADSHEETS.search(str(question)):
            raise InputError(
                f"the column {key!r} holds {text!r}, which is a spreadsheet's error value. "
                "Mend that cell's formula, or remove the row"
            )
    is_date = answer and isinstance(row[answer], str) and _AS_DATE.fullmatch(row[answer])
    if answer and is_date and not _ABOUT_DATES.search(str(question)):
        raise InputError(
            f"the answer {row[answer]!r} looks like a fraction that a spreadsheet took for a date. Format "
            "the column as text and type it again. If it is a date, write its month in full"
        )
    if (label := _total_label(row, question)) and (answer is None or _is_figure(row[answer])):
        raise InputError(f"this is a spreadsheet's row of totals ({label!r}), and no task. Remove the row")


def _texts_of_task(row: Mapping[str, Any], answer: str | None) -> Iterator[tuple[str, str]]:
    """Each after its column. An error in another column, such as a score, does no harm."""
    options = (key for _, key in option_columns(tuple(row)))
    for key in filter(None, (*find_each(row, _PARTS).values(), answer, *options)):
        for text in _short_texts(row[key]):
            yield key, text


def _short_texts(value: Any) -> Iterator[str]:
    """An answer may be 100 MB of tests, which are not looked through."""
    if isinstance(value, str) and len(value) <= _LONGEST_LIST:
        value = unpack(value)
        if isinstance(value, str):
            yield value
    if isinstance(value, list | dict):
        for item in islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS):
            yield from _short_texts(item)


def _is_error(text: str) -> bool:
    return bool(_ERROR.fullmatch(text)) and (not text.startswith("#") or text == text.upper())


def _total_label(row: Mapping[str, Any], question: Any) -> str | None:
    """The word stands in the question's place, or else in another cell, beside a count of the questions."""
    if isinstance(question, str) and len(question) > _LONGEST_LABEL:
        return None
    if find(row, ("body", *CONTEXT, *INPUT)):  # "Sum" may be all that there is to ask of them
        return None
    cells = row.values() if _is_figure(question) else [question]
    return next((cell for cell in cells if isinstance(cell, str) and _TOTAL.fullmatch(cell.strip())), None)


def _is_figure(value: Any) -> bool:
    return is_blank(value) or bool(_FIGURE.fullmatch(str(value).strip()))
