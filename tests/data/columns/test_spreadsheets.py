import pytest

from rollgym import InputError

ERRORS = ("#REF!", "#DIV/0!", "#N/A", "#NAME?", "#BEZUG!", "#NV", "#¡VALOR!", "#ЗНАЧ!", "Err:502", "########")


@pytest.mark.parametrize(
    "row",
    [
        *({"answer": error} for error in ERRORS),
        {"question": " #REF! ", "answer": "3"},
        {"golden_answers": ["#N/A"]},
        {"reward_model": {"ground_truth": "#NUM!"}},
        {"choices": ["3", "#REF!"], "answer": "A"},
        {"option_a": "3", "option_b": "#REF!", "answer": "A"},
    ],
    ids=ascii,
)
def test_an_error_value_is_refused(read, row):
    with pytest.raises(InputError, match=r"row 1: .* is a spreadsheet's error value"):
        read(**row)


@pytest.mark.parametrize(
    "row",
    [
        *({"question": label} for label in ("Total", "GRAND TOTAL:", "Summe", "Algebra Total", "合计")),
        {"question": "Total (12 rows)", "answer": "1,204.5"},
        {"id": "Total", "question": "12"},
    ],
    ids=ascii,
)
def test_a_row_of_totals_is_refused(read, row):
    with pytest.raises(InputError, match=r"row 1: .*row of totals"):
        read(**{"answer": 40} | row)


@pytest.mark.parametrize(
    "row",
    [
        *({"answer": gold} for gold in ("#FF0000", "#1", "#P", "#Yes!", "###", "N/A")),
        {"question": "What does Excel show for 1/0?", "answer": "#DIV/0!"},
        {"question": "What does #REF! mean?", "score": "#REF!"},
        {"question": "Total of 1 and 2"},
        {"question": "Sum", "input": "1 2"},
        {"question": "Summe", "answer": "sum"},
        {"id": "sum"},
    ],
    ids=str,
)
def test_what_only_looks_like_them_is_played(read, row):
    assert read(**{"answer": "3"} | row).prompt


@pytest.mark.parametrize("answer", ["2-Jan", "01. Feb"])
def test_a_fraction_that_became_a_date_is_refused(read, answer):
    with pytest.raises(InputError, match="took for a date"):
        read(answer=answer)
    assert answer in read(question="When is it?", answer=answer).answer
