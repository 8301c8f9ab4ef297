import pytest

from rollgym import InputError, ToolEnv, make_env


def gold(task):
    return task.answer[0] if isinstance(task.answer, list) else task.answer


@pytest.mark.parametrize(
    "row",
    [
        *({name: 7} for name in ("golden_answer", "Gold Answer", "expected_answer", "correct_answer", "gt")),
        {"label": "easy", "final_answer": "7"},
        {"label": "algebra", "final_answer": "7"},
        {"label": True, "final_answer": "7"},
        {"label": 3, "golden_answer": "7"},
        {"label": 3, "answer": "7"},
        {"target": "students", "reference_answer": "7"},
        {"target": "7", "label": "8"},
        {"reward_model": {"ground_truth": "7"}, "answer": "8"},
        {"answer": "7", "ground_truth": "$7.0$", "final_answer": "x = 7", "gt": "So \\boxed{\\frac{14}{2}}."},
        {"answer": "7", "answers": None, "gold": False, "gt": "N/A"},
        {"answers": ["7", "seven"], "answer": "seven"},
    ],
    ids=str,
)
def test_the_answer_is_found_among_its_rivals(read, row):
    assert gold(read(**row)) == "7"


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "7", "ground_truth": "8"},
        {"answer": "7", "final_answer": "-7"},
        {"answer": "7 is wrong.\n#### 8", "final_answer": "7"},
        {"answer": "7", "target": "7 or 8"},
        {"answer": "Oslo", "golden_answer": "Bern"},
        {"label": "8", "final_answer": "7"},
        {"answer": "A", "answer_text": "z", "choices": ["x", "y", "z"]},
        {"answer": "A", "answer_index": 2, "choices": ["x", "y", "z"]},
    ],
    ids=str,
)
def test_columns_that_disagree_are_refused_until_one_is_named(read, row):
    first, second, *_ = row
    with pytest.raises(InputError, match=f"row 1: the columns '{first}'.* '{second}'.*--column answer="):
        read(**row)
    if "choices" not in row:
        assert gold(read({"answer": second}, **row)) == row[second]
        assert gold(read({"answer": first}, **row)) != row[second]


def test_a_level_does_not_outrank_a_solution_or_an_options_letter():
    rows = [
        {"problem": "?", "label": "hard", "solution": "So \\boxed{7}."},
        {"problem": "?", "label": "hard", "choices": ["x", "y"], "answerKey": "B"},
    ]
    assert [task.answer for task in make_env("math").read_tasks(rows)] == [["7"], ["B"]]


def test_a_column_that_the_environment_reads_itself_stays_out_of_it():
    class Own(ToolEnv):
        async def grade(self, answer):
            return answer == self.task.extra["expected_answer"]

    rows = [
        {"question": "?", "expected_answer": "7"},
        {"question": "?", "expected_answer": "7", "answer": "8"},
    ]
    assert [task.answer for task in make_env(Own).read_tasks(rows)] == [None, "8"]
