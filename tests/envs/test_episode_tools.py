"""Tools that differ by task, calls in order, and rewards for the final state."""

import asyncio

import pytest

from rollgym import Call, Engine, InputError, Task, ToolEnv, make_env, python_tool, tool
from rollgym.envs.episode.written import grade_response
from tests.support.chat import FakeChat
from tests.support.replay import Abort, Replay, play
from tests.support.serving import serve

ran = []


@tool
async def look_up(order: str) -> str:
    ran.append("look_up")
    return "sent"


class Desk(ToolEnv):
    @tool
    async def refund(self, order: str) -> str:
        ran.append("refund")
        return "refunded"

    tools = (look_up, refund)

    async def areset(self, task, *, seed=None):
        self.tools = [each for each in self.tools if each.name in task.extra["tools"]]
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return 1


def task(*tools):
    return Task(id="1", prompt="Help.", extra={"tools": tools})


def native(*names):
    return "\n".join(
        f'<tool_call>\n{{"name": "{n}", "arguments": {{"order": "A"}}}}\n</tool_call>' for n in names
    )


def with_areset(choose, base=Desk, **members):
    async def areset(self, task, *, seed=None):
        self.tools = choose(self)
        return await ToolEnv.areset(self, task, seed=seed)

    return type("Chooser", (base,), {"areset": areset, "grade": Desk.grade, **members})


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def test_an_excluded_tag_is_neither_described_nor_run_and_is_back_for_the_next_episode():
    with Desk() as env:
        prompt, _ = env.reset(options={"task": task("look_up")})
        assert "there is no tool 'refund'" in env.step("<refund>A</refund>")[0]
        assert "refund" not in prompt and ran == []
        prompt, _ = env.reset(options={"task": task("refund")})
        assert "look_up" not in prompt and "refunded" in env.step("<refund>A</refund>")[0]


async def test_an_excluded_native_call_never_runs_even_after_a_restore(qwen):
    settings = {"env": Desk, "task": task("look_up"), "calls": "hermes"}
    aborted, _ = await play(qwen, native("look_up"), Abort(["So"]), **settings)
    episode, _ = await play(qwen, native("refund"), "Sorry.", resume=aborted, **settings)
    assert aborted.checkpoint is not None and ran == ["look_up"]
    assert "there is no tool 'refund'; the tools are look_up" in episode.text


async def test_the_template_describes_each_episodes_own_tools(qwen):
    choices = [("look_up",), ("refund",), (), ("look_up", "refund"), ("look_up",)]
    policy = Replay(*[native("look_up"), "Done."] * len(choices))
    async with Engine(policy, Desk, tokenizer=qwen, calls="hermes") as engine:
        for names in choices:
            episode = await engine.run(task(*names))
            prompt = qwen.decode(episode.prompt_ids)
            assert tuple(name for name in ("look_up", "refund") if f'"{name}"' in prompt) == names
            assert tuple(declared["function"]["name"] for declared in episode.tools) == names
            assert episode.metrics["tool_errors"] == ("look_up" not in names)


async def test_a_chat_api_is_sent_each_episodes_own_tools():
    def say(body):
        return " ".join(declared["function"]["name"] for declared in body.get("tools", ())) or "none"

    with serve(FakeChat(say)) as api:
        async with Engine(f"openai:{api.base}", Desk, calls="auto") as engine:
            assert [(await engine.run(task(*n))).answer for n in (["refund"], [])] == ["refund", "none"]


@pytest.mark.parametrize(
    "choose",
    [
        lambda env: (env.refund,),
        lambda env: filter(lambda each: each != look_up, env.tools),
        lambda env: [each for each in env.tools if each == env.refund],
    ],
)
def test_a_method_can_be_chosen_through_self(choose):
    with with_areset(choose)(tasks=[task()]) as env:
        assert "look_up" not in env.reset()[0] and "refunded" in env.step("<refund>A</refund>")[0]


async def test_limits_hold_for_a_tool_that_each_episode_makes_anew():
    busy, most = [], []

    async def work(text: str) -> str:
        busy.append(1)
        await asyncio.sleep(0.005)
        most.append(len(busy))
        return str(busy.pop())

    async with make_env(with_areset(lambda env: [tool(work, concurrency=2)], ToolEnv)).open() as pool:
        await asyncio.gather(*(grade_response(pool.new(), task(), ["<work>a</work>"]) for _ in range(8)))
    assert (len(most), max(most)) == (8, 2)


async def test_a_tool_that_the_class_does_not_list_is_not_lost_in_a_restore(smol):
    turns = "<look_up>A</look_up>", Abort(["So"])
    plain = with_areset(lambda env: [look_up], ToolEnv)
    assert (await play(smol, *turns, env=plain, task=task()))[0].checkpoint is None
    forgetful = with_areset(lambda env: [look_up], ToolEnv, snapshot=lambda env: [1, 0])
    aborted, _ = await play(smol, *turns, env=forgetful, task=task())
    with pytest.raises(InputError, match=r"Chooser offered look_up before its snapshot.*in arestore"):
        await play(smol, "Done.", env=forgetful, task=task(), resume=aborted)


@pytest.mark.parametrize(
    "chosen, message",
    [(look_up, "must be a list"), (["look_up"], "not a tool"), ([python_tool()], "must be started before")],
)
def test_a_choice_that_cannot_be_honoured_is_refused(chosen, message):
    with with_areset(lambda env: chosen)(tasks=[task()]) as env, pytest.raises(InputError, match=message):
        env.reset()


def test_a_choice_after_the_prompt_is_refused():
    class Late(Desk):
        async def areset(self, task, *, seed=None):
            prompt = await ToolEnv.areset(self, task, seed=seed)
            self.tools = [look_up]
            return prompt

    with Late(tasks=[task()]) as env, pytest.raises(InputError, match=r"Late.areset .* before calling super"):
        env.reset()


def test_an_environment_that_lists_no_tools_may_use_the_name_for_its_own_things():
    with with_areset(lambda env: {"saw": 1}, ToolEnv)(tasks=[task()]) as env:
        env.reset()
        assert env.step("Done.")[1] == 1 and env.tools == {"saw": 1}


class Hotel(ToolEnv):
    grades_state = True
    booked = ()

    @tool(ordered=True)
    async def book(self, room: str) -> str:
        await asyncio.sleep(0.005)
        self.booked += (room,)
        return "booked"

    @tool
    async def bookings(self) -> list:
        return list(self.booked)

    tools = (book, bookings)

    async def grade(self, answer):
        return self.booked == ("7",)


async def test_a_turn_with_an_ordered_tool_runs_its_calls_in_order():
    async with make_env(Hotel).open() as pool:
        results = await pool.new().run_calls(
            [Call("bookings"), Call("book", {"room": "7"}), Call("bookings")]
        )
    assert [result.text for result in results] == ["[]", "booked", '["7"]']


@pytest.mark.parametrize("turns", [["<book>7</book>", ""], ["<bookings></bookings>", "<book>7</book>"]])
@pytest.mark.parametrize("grades_state", [True, False])
async def test_the_final_state_is_graded_only_where_the_class_asks(turns, grades_state):
    async with make_env(type("Inn", (Hotel,), {"grades_state": grades_state})).open() as pool:
        assert (await grade_response(pool.new(), task(), turns, 2)).value == grades_state
        assert (await grade_response(pool.new(), task(), [""], 2)).value == 0
