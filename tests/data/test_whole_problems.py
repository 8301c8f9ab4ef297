"""A row is never played without part of its problem. The rows are invented, in public data sets' shapes."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import Env, InputError, Message, Rendered, Task, make_env
from rollgym.data.columns import to_task
from tests.support import write_rows

QUESTION = "Which is a metal?"
TEXTS = ["wood", "tin, mostly", "glass"]
PROMPT = f"{QUESTION}\nA. wood\nB. tin, mostly\nC. glass"
ARC = [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]
BY_LETTER = dict(zip("ABC", TEXTS, strict=True))
SHAPES = {
    "MMLU": {"choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"options": TEXTS, "answer": "B", "answer_index": 1},
    "ARC": {"choices": {"text": TEXTS, "label": ["A", "B", "C"]}, "answerKey": "B"},
    "ARC, numbered": {"choices": {"text": TEXTS, "label": ["1", "2", "3"]}, "answerKey": "2"},
    "ARC's own files": {"question": {"stem": QUESTION, "choices": ARC}, "answerKey": "B"},
    "OpenBookQA": {"question": None, "question_stem": QUESTION, "choices": ARC, "answerKey": "B"},
    "AQuA": {"options": ["A)wood", "B)B)tin, mostly", "C)glass"], "correct": "B"},
    "MathQA": {"options": "a ) wood , b ) tin, mostly , c ) glass", "correct": "b"},
    "MathQA, listed": {"options": "['a ) wood', 'b ) tin, mostly', 'c ) glass']", "correct": "b"},
    "AGIEval": {"passage": None, "options": ["(A)wood", "(B)tin, mostly", "(C)glass"], "label": "B"},
    "MedQA": {"options": BY_LETTER | {"D": None}, "answer": "tin, mostly", "answer_idx": "B"},
    "FlashRAG": {"choices": TEXTS, "golden_answers": [1]},
    "C-Eval": BY_LETTER | {"answer": "B"},
    "verl": {"options": TEXTS, "reward_model": {"ground_truth": "(B)"}},
    "typed, with bars": {"options": "wood | tin, mostly | glass", "answer": "Tin, mostly"},
    "typed, with letters": {"Options": "A. wood B. tin, mostly C. glass", "Answer": "B. tin, mostly"},
    "typed, in columns": {f"Option {k}": v for k, v in BY_LETTER.items()} | {"Correct answer": TEXTS[1]},
}


def task_of(**row):
    return to_task({"question": QUESTION} | row, 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_options_go_in_the_prompt_and_the_gold_becomes_their_letter(tmp_path, shape):
    row = {"question": QUESTION} | SHAPES[shape]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    for source in ([row], tmp_path / "t.csv"):
        for env in ("math", "search-r1"):
            [task] = make_env(env).read_tasks(source)
            assert (task.prompt, task.answer, task.extra["choices"]) == (PROMPT, ["B"], TEXTS)


def test_the_rows_own_options_are_kept():
    assert task_of(**SHAPES["AQuA"]).extra["options"] == SHAPES["AQuA"]["options"]
    assert task_of(**SHAPES["ARC"]).extra["original_choices"] == SHAPES["ARC"]["choices"]


@given(st.permutations(["0", "1", "2", "3", "A", "B", "[1, 2]"]), st.integers(0, 6))
def test_no_options_text_can_be_mistaken_for_a_stated_index_or_label(texts, gold):
    letter = "ABCDEFG"[gold]
    assert task_of(choices=texts, answer=gold).answer == letter
    assert task_of(options=texts, answer=letter, answer_index=gold).answer == letter
    assert task_of(options=texts, correct=letter.lower()).answer == letter
    assert task_of(options=texts, answer_text=texts[gold]).answer == letter


@pytest.mark.parametrize(
    ("options", "answer", "gold"),
    [
        (["10", "12"], 12, "B"),
        (["[0, 1]", "[1, 2]"], "[1, 2]", "B"),
        (TEXTS, ["A", "glass"], ["A", "C"]),
        (TEXTS, "A, C", "A, C"),
        (TEXTS, None, None),
        ("a ) f ( b ) , b ) 2", "2", "B"),
        ([f"class {n}" for n in range(28)], 27, "AB"),
    ],
)
def test_less_usual_golds(options, answer, gold):
    assert task_of(options=options, answer=answer).answer == gold


@pytest.mark.parametrize(
    ("options", "answer", "message"),
    [
        (["1", "2", "3"], "2", "could be option B or C.*--column answer_index=answer"),
        ([1, 2, 3], 2, "could be option B or C"),
        (["B", "A", "O"], "A", "could be option A or B.*--column answer_letter=answer"),
        (TEXTS, 3, "no letter, 0-based index or text"),
        (TEXTS, "D", "no letter"),
        (TEXTS, "B. wood", "no letter"),
    ],
)
def test_a_gold_that_names_no_one_option_is_refused(options, answer, message):
    with pytest.raises(InputError, match=message):
        task_of(options=options, answer=answer)


def test_the_fixes_that_those_messages_name_work():
    def read(**columns):
        [task] = make_env("math").read_tasks(
            [{"question": "?", "options": ["1", "2", "3"], "answer": "2"}], columns=columns
        )
        return task.answer

    assert [read(answer_index="answer"), read(answer_text="answer")] == [["C"], ["B"]]
    assert read(notes="options") == ["2"]


def test_options_follow_the_last_user_message_of_a_rows_own_prompt():
    messages = [Message("user", "Hi"), Message("assistant", "Hello"), Message("user", QUESTION)]
    task = task_of(prompt=messages, choices=TEXTS, answer=1)
    assert task.prompt == (*messages[:2], Message("user", PROMPT))
    with pytest.raises(InputError, match="lacks the row's options"):
        task_of(prompt=Rendered(QUESTION), choices=TEXTS, answer=1)


def test_options_that_the_question_only_mentions_are_listed_all_the_same():
    assert task_of(question="Tin or a lead?", choices=["Tin", "lead"]).prompt.endswith("\nA. Tin\nB. lead")


@pytest.mark.parametrize(
    "extra",
    [
        {"options": {"verbose": True, "depth": 2}},
        {"options": None, "choices": []},
        {"options": "fast"},
        {"a": 1, "b": 2},
        {"body": "Which is"},
        {"final_answer": "C"},
    ],
)
def test_a_row_that_was_whole_gives_the_task_that_stored_runs_know(extra):
    assert task_of(answer="tin", **extra) == Task(id="0", prompt=QUESTION, answer="tin", extra=extra)


def test_so_does_one_whose_prompt_lists_its_options():
    prompt = f"{QUESTION} (A) wood (B) tin, mostly (C) glass"
    task = task_of(question=prompt, options=TEXTS, answer="B")
    assert task == Task(id="0", prompt=prompt, answer="B", extra={"options": TEXTS})
    by_index = task_of(question=prompt, options=TEXTS, answer=1)
    assert (by_index.prompt, by_index.answer) == (prompt, "B")


def test_a_body_or_passage_comes_before_its_question():
    svamp = {
        "ID": "a",
        "Body": "Ann has 3 figs. If she eats 1",
        "Question": "how many remain?",
        "Answer": 2.0,
    }
    [task] = make_env("math").read_tasks([svamp])
    assert (task.prompt, task.answer) == ("Ann has 3 figs. If she eats 1 how many remain?", ["2"])
    assert task_of(article="Tin is soft.", options=TEXTS).prompt == f"Tin is soft.\n\n{PROMPT}"
    assert task_of(prompt="Write f.", body="return 1").prompt == "Write f."


def test_final_answer_is_an_answer():
    [task] = make_env("math").read_tasks([{"question": "?", "solution": ["Long."], "final_answer": ["7"]}])
    assert task.answer == ["7"]


@pytest.mark.parametrize("env", ["search-r1", "math"])
def test_a_letter_earns_the_reward_and_its_index_does_not(cli, tmp_path, env):
    tasks = write_rows(tmp_path / "t.jsonl", [{"question": QUESTION} | SHAPES["MMLU"]])
    responses = [{"task_id": 0, "response": f"<answer>{said}</answer>"} for said in "B1C"]
    path = write_rows(tmp_path / "r.jsonl", responses)
    printed = cli("score", env, "--tasks", tasks, "--responses", path)[1]
    assert [json.loads(line)["reward"] for line in printed.splitlines()] == [1, 0, 0]


@pytest.mark.parametrize("answer, letter", [(1, "B"), ("none of them", None)])
def test_a_users_environment_gets_the_options_in_its_prompt_and_keeps_its_own_answer(answer, letter):
    task = Env.task_from_row({"question": "Which?", "choices": ["red", "blue"], "answer": answer}, 0)
    assert (task.prompt, task.answer) == ("Which?\nA. red\nB. blue", str(answer))
    assert (task.extra["choices"], task.extra.get("answer_letter")) == (["red", "blue"], letter)
