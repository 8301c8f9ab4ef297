import asyncio
import json

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from rollgym import InputError, Task, make_env
from rollgym.data.rows import read_rows
from rollgym.envs.episode.written import grade_response
from rollgym.envs.math.answers import last_answer
from rollgym.envs.math.compare import verdict
from rollgym.envs.math.env import Math
from rollgym.trainers.verl import compute_score
from tests.support import shared, write_rows


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\\boxed{1} then \\boxed{\\frac{1}{2}}.", "\\frac{1}{2}"),
        ("\\boxed{\\{1\\}} ", "\\{1\\}"),
        ("$\\boxed 5$", "5"),
        ("\\boxed{1} <answer> 2 </answer>", "2"),
        ("<answer>\\fbox{3}</answer>", "3"),
        ("\\boxed{1} or \\boxed{2", None),
        ("The answer is 4", None),
        ("\\boxed{" * 50_000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_last_box_or_tag_is_the_answer(text, answer):
    assert last_answer(text) == answer


@pytest.mark.parametrize(
    ("gold", "response", "reward"),
    [
        ("\\frac{1}{2}", "\\boxed{0.5}", 1),
        ("work\n#### 1,000", "<answer>$1000.00</answer>", 1),
        ("2\\sqrt{2}", "<think>\\boxed{1}</think>\\boxed{\\sqrt{8}}", 1),
        ("(1, 2)", "\\boxed{\\left(1,2\\right)}", 1),
        ("18", "\\boxed{18 \\text{ dollars}}", 1),
        ("(1, 2)", "\\boxed{(2, 1)}", 0),
        ("18", "\\boxed{17, 18, 19}", 0),
        ("18", "<think>\\boxed{18}</think>", 0),
        ("18", "\\boxed{18.01}", 0),
        ("18", "\\boxed{'''\\\\\"); print(True) #\ud800}", 0),
    ],
    ids=ascii,
)
def test_equivalent_answers_earn_the_reward(gold, response, reward):
    assert compute_score("math", response, gold, env="math")["score"] == reward


async def test_notation_that_is_easy_to_misread_is_judged_rightly():
    wrong = [
        ("5", r"5 \text{ or 3}"),
        ("5", r"5 \textbf{ or seven}"),
        ("5", r"5 \text{ or } \text{seven}"),
        ("5", r"5 \mbox{ (maybe 3)}"),
        ("5", r"5\text{ cm}, 7\text{ cm}"),
        ("5", r"5\text{ cm} + \frac{7}{2}"),
        ("5", r"5\text{ hours } 30\text{ minutes}"),
        ("5", r"2 \quad 3"),
        ("8", r"5 + 3\mathrm{i}"),
        ("0.0000001", "0.0000002"),
        (r"\text{A}", r"\text{A} \text{ or } \text{B}"),
    ]
    right = [
        ("5, 7", r"7\text{ cm} \text{ and } 5\text{ cm}"),
        ("1000", r"1\,000"),
        ("18", "**18 dollars**"),
        ("5+3i", r"5 + 3\mathrm{i}"),
        (1e-7, "0.0000001"),
        (r"15\mbox{ cm}^2", r"15 \, \text{cm}^{2}"),
        ("5", r"5 \text{ km}/\text{h}"),
        (r"\frac{270}7\text{ degrees}", r"\frac{540}{14}"),
        (r"\text{(C)}", "C"),
        (r"\frac52", r"2 \frac{1}{2}"),
        ("7", r"\log_2 128"),
    ]
    pairs = [(Task(id="1", prompt="?", answer=gold), f"\\boxed{{{a}}}") for gold, a in wrong + right]
    found = await rewards(pairs)
    assert [case for case, reward in zip(wrong + right, found, strict=True) if reward] == right


async def test_a_hedge_cannot_lead_a_vote():
    async with make_env("math").open() as pool:
        assert not any([await pool.new().same_answer(first, "5") for first in ("5} {3", r"5 \text{ or 3}")])


def test_a_runaway_answer_is_cut_off_away_from_the_main_thread_and_grading_goes_on():
    scores = [
        compute_score("math", f"\\boxed{{{a}}}", "2", env="math", verify_seconds=2)
        for a in ("9^{9^{9^{9}}}", "4/2")
    ]
    assert [(found["score"], found["verify_timeout"]) for found in scores] == [(0, 1), (1, 0)]


def test_rows_give_their_final_answer():
    rows = [
        {"question": "?", "answer": "So 9.\n#### 9"},
        {"problem": "?", "solution": "So $\\boxed{9}$."},
        {"prompt": "?", "answer": 9.0},
    ]
    assert [Math.task_from_row(row, 0).answer for row in rows] == [["9"]] * 3
    with pytest.raises(InputError, match="no answer"):
        Math.task_from_row({"problem": "?", "solution": "Nine."}, 0)


async def rewards(pairs, **options):
    async with make_env("math", **options).open() as pool:
        graded = await asyncio.gather(*(grade_response(pool.new(), task, text, 1) for task, text in pairs))
    return [reward.value for reward in graded]


@pytest.mark.real
async def test_it_agrees_with_gsm8ks_published_labels():
    pairs, labels = [], []
    for number, (_, row, *_) in enumerate(read_rows(shared("data/math/gsm8k_model_solutions.jsonl.gz"))):
        for solution in (value for value in row.values() if isinstance(value, dict)):
            pairs.append((Math.task_from_row(row, number), solution["solution"]))
            labels.append(solution["is_correct"])
    found = await rewards(pairs, answer_line="A:")
    wrong = [
        (task.answer, text[-30:]) for (task, text), a, b in zip(pairs, found, labels, strict=True) if a != b
    ]
    assert len(labels) == 5276 and wrong == []


async def test_it_accepts_math500s_own_solutions():
    tasks = list(make_env("math").read_tasks(shared("data/math/math500.jsonl.gz")))
    found = await rewards((task, task.extra["solution"]) for task in tasks)
    assert len(tasks) == 500 and sum(found) == 500


@pytest.mark.parametrize("name", ["gsm8k_test.jsonl.gz", "math500.jsonl.gz"])
def test_junk_earns_nothing(cli, name):
    status, out, err = cli("probe", "math", "--tasks", shared(f"data/math/{name}"), "--limit", 4)
    assert status == 0, out + err


def test_gymnasiums_checker_passes_and_the_python_tool_is_an_option():
    with gymnasium.make(
        "rollgym/Math-v0", tasks=[Task(id="1", prompt="6*7?", answer=42)], python=True
    ) as env:
        check_env(env.unwrapped)
        assert "<python>code</python>" in env.reset()[0]
        assert env.step("<python>6*7</python>\\boxed{1}")[0] == "\n<result>42</result>\n"
        assert env.step("\\boxed{42}")[1:3] == (1, True)


DAPO = (
    "Solve it. The last line of your response should be of the form Answer: $Answer (without quotes).\n\n6*7?"
)
VERL_GSM8K = 'What is 6*7? Let\'s think step by step and output the final answer after "####".'


@pytest.mark.parametrize(
    ("prompt", "right", "wrong"),
    [
        (
            DAPO,
            [
                "Answer: 42",
                "So.\n**Answer: 42**",
                "**Final Answer**: $42$.",
                "### Answer:\n$$\n42\n$$\n\nDone.",
                "- answer: `42`",
                "\u2705 Final Answer: **42** apples",
                "It is even. Answer: 42 apples",
                "Answer: \\boxed{42}",
                "Answer: 41\nNo, wait.\nAnswer: 42",
                "Answer: 42\nCheck: \\boxed{6} sevens.",
                "Answer: as follows.\n\\boxed{42}",
                "\\boxed{42}",
            ],
            [
                "Wrong answer: 42",
                "Answer: 42\nAnswer: 41",
                "Answer: 41\n\\boxed{42}",
                "Answer: 41 or 42",
                "#### 42",
            ],
        ),
        (
            VERL_GSM8K,
            [
                "So.\n#### 42",
                "It is 42. ####42",
                "#### **42**",
                "#### Final Answer\n42",
                "#### Step 2\n\\boxed{42}",
            ],
            ["\\boxed{42}\n#### 41", "Answer: 42", "<think>#### 42</think>", "##### 42"],
        ),
        ("#### Problem\nWrite down 6*7.\nAnswer:", ["\\boxed{42}\nAnswer: 7"], ["Answer: 42", "#### 42"]),
    ],
    ids=["Answer:", "####", "no line is asked for"],
)
async def test_a_row_that_asks_for_an_answer_line_is_graded_by_it(prompt, right, wrong):
    task = Math.task_from_row({"prompt": [{"role": "user", "content": prompt}], "answer": "42"}, 0)
    found = await rewards((task, text) for text in right + wrong)
    assert [text for text, reward in zip(right + wrong, found, strict=True) if reward] == right


async def test_several_boxes_are_one_answer_only_for_several_values():
    cases = [
        ("-3, 8", r"\boxed{8} and \boxed{-3}", 1),
        ("-3, 8", r"First \boxed{x=8}, then \boxed{x=-3}. So \boxed{x=8} and \boxed{x=-3}.", 1),
        ("-3, 8", r"\boxed{8} and \boxed{-3}, so \boxed{-3, 8}", 1),
        (r"\pm 2", r"\boxed{2}, \boxed{-2}", 1),
        ("-3, 8", r"\boxed{5}, \boxed{8} and \boxed{-3}", 0),
        ("-3, 8", r"<think>\boxed{8}</think>\boxed{-3}", 0),
        ("-3, 8", r"\boxed{8} and \boxed{-3} and \boxed{", 0),
        ("(-3, 8)", r"\boxed{-3} and \boxed{8}", 0),
        ("3, 3", r"\boxed{3} and \boxed{3}", 1),
        ("3, 3", r"\boxed{3}", 0),
        ("-3, 8", r"It is \boxed{8}. No, that is wrong. It is \boxed{-3}.", 0),
        ("8", r"\boxed{8} and \boxed{-3}", 0),
        (r"So $\boxed{-3}$ and $\boxed{8}$.", r"\boxed{8, -3}", 1),
        (r"So $\boxed{-3}$ and $\boxed{8}$.", r"\boxed{8}", 0),
        (r"So $\boxed{\frac{1}{\sqrt2}}$, or $\boxed{\frac{\sqrt2}{2}}$.", r"\boxed{2^{-1/2}}", 1),
    ]
    found = await rewards((Task(id="1", prompt="?", answer=gold), text) for gold, text, _ in cases)
    assert [case for case, reward in zip(cases, found, strict=True) if reward != case[2]] == []


@pytest.mark.parametrize("gold", ["A: 12, B: 18", "A:B = 1:2", "A: B = 1: 2", "A:B:C"])
def test_a_gold_is_kept_whole(gold):
    assert Math.task_from_row({"question": "?", "answer": gold}, 0).answer == [gold]


async def test_a_letter_stands_for_the_option_that_the_row_lists():
    task = Task(id="1", prompt="How many?", answer="B", extra={"choices": ["12", "24"]})
    assert await rewards((task, f"\\boxed{{{a}}}") for a in ("24", "B. 24", "12", "B. 12")) == [1, 1, 0, 0]


async def test_the_probe_tries_the_questions_own_formula():
    async with make_env("math").open() as pool:
        env = pool.new()
        junk = env.junk(Task(id="1", prompt=r"Simplify $\sqrt{75}$.", answer=r"5\sqrt3"))
        assert junk["the question's formula"][0].endswith(r"\boxed{\sqrt{75}}")
        simple = Task(id="2", prompt=r"Simplify $1+x$ if you can.", answer="x+1")
        assert "the question's formula" not in env.junk(simple)
        decimal = Task(id="3", prompt=r"Write $\frac{7}{25}$ as a decimal.", answer="0.28")
        others = env.respellings(decimal).values()
    assert others and all(await rewards((decimal, text) for text in others))


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"question": "Give the path.", "answer": [0, 3, 4]}, ["[0, 3, 4]", "0, 3, 4"], ["0", "4, 3, 0"]),
        ({"question": "Give the periods.", "answer": [2, 2]}, ["[2, 2]"], ["2"]),
        ({"question": "Use Cramer's rule.", "answer": [-1, 4]}, ["(-1, 4)", "-1, 4"], ["4, -1"]),
        ({"question": "3+4?", "reward_model": {"ground_truth": '["7"]'}}, ["7"], ["8"]),
        ({"question": "Find a and b.", "answer": ["2", "5"]}, ["[2, 5]", "a=2, b=5"], ["2", "5"]),
        ({"question": "Find all roots.", "answer": [2, -2]}, ["[2, -2]", "-2, 2"], ["2"]),
        ({"question": "Give one root.", "answer": [2, -2]}, ["2", "-2"], ["[2, -2]"]),
        ({"question": "Which list?", "answers": ["2", "5"]}, ["2", "5"], ["[2, 5]"]),
        ({"question": "Which pair?", "answer": ["1/2", "0.5"]}, ["0.5"], ["1/2, 0.5"]),
        ({"question": "Which way?", "answer": ["east", "right"]}, ["right"], ["left"]),
        ({"question": "Which way?", "answer": [3]}, ["3", "[3]"], ["4"]),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_a_list_is_one_answer_or_alternatives_by_what_the_row_says(row, right, wrong):
    task = Math.task_from_row(row, 0)
    found = await rewards((task, f"\\boxed{{{answer}}}") for answer in right + wrong)
    assert [answer for answer, reward in zip(right + wrong, found, strict=True) if reward] == right


@pytest.mark.parametrize(
    ("question", "answer"), [("What is x?", ["2", "5"]), ("List them.", ["odd", "even"])]
)
def test_a_list_that_could_mean_either_is_refused_with_the_way_to_choose(cli, tmp_path, question, answer):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"id": "a", "question": question, "answer": answer}])
    responses = write_rows(tmp_path / "r.jsonl", [{"task_id": "a", "response": f"\\boxed{{{answer[1]}}}"}])
    status, _, err = cli("score", "math", "--tasks", tasks, "--responses", responses)
    assert status != 0 and "--column answers=answer" in " ".join(err.split())
    _, out, _ = cli("score", "math", "--tasks", tasks, "--responses", responses, "--column", "answers=answer")
    assert json.loads(out)["reward"] == 1


def test_verl_pays_no_first_item_of_a_list_of_numbers():
    scores = [compute_score("math", f"\\boxed{{{a}}}", [0, 3], env="math")["score"] for a in ("0", "[0,3]")]
    assert scores == [0, 1]


def test_a_backslash_that_json_took_for_an_escape_is_restored():
    row = json.loads(r'{"question": "?", "answer": "\frac12 \times \beta"}')
    assert Math.task_from_row(row, 0).answer == [r"\frac12 \times \beta"]


@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^{9}}}",
        "(10^{9})!",
        r"\sin 10^{4000}",
        r"e^{e^{e^{e^{e}}}}",
        r"\binom{10^{9}}{10^{8}}",
        r"\tan\frac\pi2",
    ],
)
def test_a_number_past_the_limit_is_refused_without_working_it_out(answer):
    assert verdict("2", answer, 3600, "", {}) is None


def test_the_time_limit_ends_a_comparison():
    assert verdict("x^2-1", "(x-1)(x+1)", 5, "", {}) is True
    assert verdict("x^2-1", "(x-1)(x+1)", 1e-9, "", {}) is None


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": "proof"}, "none to compare"),
        ({"label": 1, "solution": "\\boxed{7}"}, "different answers"),
        ({"problem": "See [img]a.png[/img]", "answer": 7}, "marker"),
        ({"answer_number": 7}, "--column answer=NAME"),
    ],
)
def test_a_row_whose_gold_could_not_be_earned_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        list(make_env("math").read_tasks([{"problem": "3+4?"} | row]))
