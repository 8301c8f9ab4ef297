import random

import pytest

from rollgym import Env, InputError, Observation, Task, ToolEnv, Turn, Unavailable, check_env, make_env, tool
from tests.support import QUESTIONS, search_env
from tests.support.recsys import onerec_row

TASKS = [Task(id="1", prompt="Count with <add>1</add>.", answer="7")]


class Counter(Env):
    turn = Turn(stop="</add>")

    async def areset(self, task, *, seed=None):
        self.total = 0
        return Observation(task.prompt, self.turn)

    async def astep(self, action):
        if not action.text.endswith("</add>"):
            return None
        self.total += 1
        return Observation(str(self.total), self.turn)

    async def agrade(self, actions):
        return float(bool(actions) and actions[-1].text == self.task.answer)

    def snapshot(self):
        return self.total

    async def arestore(self, task, state):
        self.total = state


class NoStop(Counter):
    turn = Turn()


class Brittle(Counter):
    async def astep(self, action):
        int(action.text)


class NeedsATurn(Counter):
    async def agrade(self, actions):
        return float(actions[-1].text == "7")


class Forgetful(Counter):
    async def arestore(self, task, state):
        self.total = 0


class Unseeded(Counter):
    async def areset(self, task, *, seed=None):
        await super().areset(task)
        return Observation(str(random.random()), self.turn)


class NoKeywords(Counter):
    def __init__(self):
        super().__init__()


class Lenient(ToolEnv):
    async def grade(self, answer):
        return float(self.task.answer in answer)


class Harsh(ToolEnv):
    async def grade(self, answer):
        return float(answer == 7)


@tool
def divide(number: str) -> float:
    if not number.isdigit():
        raise Unavailable("not a number")
    return 1 / int(number)


class CriesOutage(Harsh):
    tools = (divide,)


@pytest.mark.parametrize(
    ("kind", "fault", "remedy"),
    [
        (NoStop, "generation does not stop at it", 'Turn(stop="</add>")'),
        (Brittle, "raises ValueError", "raise ToolError"),
        (NeedsATurn, "an episode with no turn", "low reward"),
        (CriesOutage, "raises Unavailable", "keep Unavailable for outages"),
        (Forgetful, "an episode restored after '<add>1</add>'", "arestore() must put it all back"),
        (Unseeded, "gave two prompts", "from the `seed`"),
        (NoKeywords, "Gymnasium's checker says", "pass its keywords on"),
        (Lenient, "junk (many answers at once) earns 1", "by equality"),
        (Harsh, "the right answer earns only 0", "references()"),
    ],
)
def test_each_fault_is_found_and_its_remedy_given(kind, fault, remedy):
    with pytest.raises(AssertionError) as raised:
        check_env(kind, TASKS)
    assert fault in str(raised.value) and remedy in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "row"),
    [
        (make_env(Counter), {"question": "Count with <add>1</add>.", "answer": "7"}),
        (make_env("math", python=True), {"question": "3+4?", "answer": "7"}),
        (make_env("recsys"), onerec_row()),
        (
            make_env("code", multi_turn=True, seconds=0.3),
            {
                "question": "Double.",
                "tests": [{"input": "4", "output": "8"}, {"input": "21", "output": "42"}],
            },
        ),
        (search_env(), None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_sound_environments_pass(spec, row):
    assert check_env(spec, [row] if row else QUESTIONS) is None


def test_shaping_is_a_fault_until_it_is_allowed():
    shaped = make_env("search-r1", retriever="none", format_reward=0.2)
    rows = [{"question": "Where?", "answer": "Corvane"}]
    with pytest.raises(AssertionError, match=r"junk \(swapped letters\) earns 0.2.*`allow`"):
        check_env(shaped, rows)
    check_env(shaped, rows, allow=0.2)
    with pytest.raises(InputError, match="below the full reward"):
        check_env(shaped, rows, allow=1)


def test_a_respelling_that_is_refused_is_a_fault():
    paper = make_env("search-r1", retriever="none", preset="paper")
    with pytest.raises(AssertionError, match=r"with quotation marks earns only 0.*respellings\(\)"):
        check_env(paper, [{"question": "Where?", "answer": "Corvane"}])
