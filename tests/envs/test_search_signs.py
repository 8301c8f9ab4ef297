"""Signs on numbers, and markup around an answer. The cases are model-written."""
# ruff: noqa: RUF001

import pytest

from rollgym.envs.episode.written import grade_response
from rollgym.envs.search_r1.env import SearchR1
from rollgym.envs.search_r1.matching import matches
from rollgym.envs.search_r1.signs import signs_asked_for
from tests.support import search_env

PLAIN = ["18", "$18$", "$$ 18 $$", "\\(18\\)", '"18"', "'18'", "“18”", "`18`", "**18**", "18.", "eighteen"]
DOLLARS = ["$18", "18$", "\\$18", "$\\$18$", "\\boxed{\\$18}", "＄18"]
PERCENT = ["18%", "18 percent", "$18\\%$", "18％", "18٪"]
MONEY = [*DOLLARS, "€18", "£18", "₩18"]
SIGNED = [*MONEY, *PERCENT, "18¢", "18‰", "18'", "18′", '18"', "18″", "#18", "§18"]
NEVER = ["$18%", "$€18", "-₹18", "18!", "18°", "$-18$", "$19"]


@pytest.mark.parametrize(
    ("question", "right"),
    [
        ("How many players are on the field?", []),
        ("A pen costs $3. How many can you buy for the price of a book?", []),
        ("How many students scored above 50 percent?", []),
        ("The film that cost the most money won how many awards?", []),
        ("How many dollar bills are in the jar?", []),
        ("How many pounds does it weigh?", []),
        ("How much does the most expensive bike weigh?", []),
        ("How much time did she spend?", []),
        ("How much is 9 + 9?", []),
        ("The price doubled in what year of the reign?", []),
        ("What is the population of the town with the highest rent?", []),
        ("What is the price index?", []),
        ("What is a tortoise's heart rate?", []),
        ("What is it?", []),
        ("How much does a ticket cost?", MONEY),
        ("how much is a stamp", MONEY),
        ("What was the price of a ticket in 1990?", MONEY),
        ("What does a loaf of bread cost?", MONEY),
        ("What was the share price?", MONEY),
        ("The ticket was sold for how much?", MONEY),
        ("cost of a passport", MONEY),
        ("What is the price after a 10% discount?", MONEY),
        ("How many US dollars is the fee?", DOLLARS),
        ("She had $20 and spent $2. How much is left?", DOLLARS),
        ("A ticket is $20. What is its price in euros?", ["€18"]),
        ("What is the fare in pounds?", ["£18"]),
        ("What does it cost? Answer in cents.", ["18¢"]),
        ("What percentage of voters stayed at home?", PERCENT),
        ("By what percent did the price rise?", PERCENT),
        ("How much did the price rise, in percent?", PERCENT),
        ("How many percent voted?", PERCENT),
        ("What is the unemployment rate?", PERCENT),
        ("What share of the budget goes to schools?", PERCENT),
        ("How much of the land is forest?", PERCENT),
        ("Two books are $9 each. What is the total?", DOLLARS),
        ("What is the total?", []),
        ("How many inches wide is it?", ['18"', "18″"]),
        ("How tall is it in feet?", ["18'", "18′"]),
        ("What number did he wear?", ["#18"]),
    ],
)
def test_an_answer_adds_only_a_sign_that_the_question_asks_for(question, right):
    signs = signs_asked_for(question, "18")
    assert [answer for answer in PLAIN + SIGNED + NEVER if matches(answer, "18", signs)] == PLAIN + right


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("$18", ["18", "$18$", "\\$18"], ["€18", "18%"]),
        ("$5-$10", ["$5–$10", "5-10"], ["$5", "€5-€10"]),
        ("5'11\"", ["5′11″", "5' 11''", "“5'11\"”"], ["5\"11'"]),
        ("Apollo 11", ['"Apollo 11"', "‘Apollo 11’"], ["Apollo $11"]),
        ("0.18", [".18"], ["0.18%"]),
    ],
)
def test_an_answer_may_leave_out_the_golds_sign_but_not_change_it(gold, right, wrong):
    signs = signs_asked_for("What is the probability?", gold)
    assert [answer for answer in right + wrong if matches(answer, gold, signs)] == right


async def paid(row, answers, **options):
    task = SearchR1.task_from_row(row, 0)
    async with search_env(**options).open() as pool:
        return [a for a in answers if (await grade_response(pool.new(), task, f"<answer>{a}</answer>")).value]


@pytest.mark.parametrize(("letter", "other", "text"), [("B", "A", "tin"), ("A", "B", "wood")])
async def test_a_choice_letter_may_be_in_markup(letter, other, text):
    forms = [
        *("$@$", "$$@$$", "$ @ $.", "\\(@\\)", "\\[ @ \\]", "\\boxed{@}", "\\text{@}", "**@**", "{\\bf @}"),
        *("$\\mathbf{@}$", "\\textbf{(@)}", "\\boxed{\\textbf{\\text{@}}}", "**$@$**", "**\\boxed{@}**"),
        *("Option $@$", "$\\left(@\\right)$", f"$@$ {text}", f"**@**. {text}", f"\\text{{@ }} {text}"),
        f"$\\textbf{{(@)}}\\ \\text{{{text}}}$",
    ]
    right = [form.replace("@", letter) for form in forms]
    wrong = [form.replace("@", other) for form in forms]
    wrong += ["$A$ or $B$", "$A, B$", "\\text{A}\\text{B}", "**A** **B**", "$$", "\\text{}"]
    wrong += [f"${letter}", f"$\\neg {letter}$", f"${letter}^2$", f"\\bar{{{letter}}}", f"${letter}$. wool"]
    row = {"question": "Which?", "answer": letter, "choices": ["wood", "tin", "wool"]}
    assert await paid(row, right + wrong) == right


async def test_options_that_differ_only_in_a_sign_stay_apart():
    row = {"question": "What is the price?", "answer": "A", "choices": ["$18", "18", "18%"]}
    assert await paid(row, ["A", "18", "18%"]) == ["A"]


async def test_the_question_is_read_without_the_prompts_instructions():
    def row(question):
        return {
            "prompt": f"How many searches? Any. What is the cost? None. Question: {question}",
            "answer": 18,
        }

    assert await paid(row("what is the fee"), ["18", "$18", "18%"]) == ["18", "$18"]
    assert await paid(row("size of the team"), ["18", "$18", "18%"]) == ["18"]


async def test_the_paper_preset_still_ignores_every_ascii_sign():
    row = {"question": "How many players?", "answer": "18"}
    assert await paid(row, ["$18", "18%", "\\text{18}"], preset="paper") == ["$18", "18%"]
