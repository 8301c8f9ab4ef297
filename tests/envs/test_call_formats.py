"""Tags and native calls, as an environment meets them."""

import inspect

import pytest

from rollgym import (
    AgentEnv,
    Code,
    Engine,
    InputError,
    Limits,
    Math,
    RecSys,
    SearchR1,
    Task,
    ToolEnv,
    Turn,
    check_env,
    make_env,
    tool,
)
from tests.support.chat import FakeChat
from tests.support.replay import Replay, play
from tests.support.serving import serve

TASK = Task(id="1", prompt="Open it.")


def native(name, arguments='{"text": "a"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@tool
def think(text: str) -> str:
    return "noted"


@tool
def unlock(text: str) -> str:
    """Opens the door."""
    return "open"


class Plain(ToolEnv):
    async def grade(self, answer):
        return self.call_counts[0] - self.call_counts[1]


class Thinking(Plain):
    tools = (think,)


class Searching(Plain):
    """Finding the key brings a tool."""

    @tool
    def find(self, text: str) -> str:
        self.tools = [*self.tools, unlock]
        return "a key " + "and dust " * 40

    tools = (find,)


class AddsAfterItsStep(Thinking):
    tools = (tool(name="find")(think.function),)

    async def astep(self, action):
        observation = await super().astep(action)
        self.tools = [*type(self).tools, unlock]
        return observation


def observations(episode):
    return [segment.text for segment in episode.segments if segment.origin == "env"]


async def test_a_tool_may_be_called_think_under_native_calls_only(qwen):
    episode, _ = await play(qwen, native("think"), "Done.", env=Thinking, task=TASK, calls="auto")
    assert episode.reward == 1 and "noted" in episode.text
    with pytest.raises(InputError, match="'think' cannot be a tool's tag, since <think> marks a thought"):
        await Engine(Replay(), Thinking, tokenizer=qwen).__aenter__()


@pytest.mark.parametrize("env", [Searching, AddsAfterItsStep])
async def test_a_tag_that_is_added_in_mid_episode_is_described_once_and_stops_a_turn(smol, env):
    turns = "<find>a</find>", "<unlock>a</unlock> and so on", "Done."
    episode, _ = await play(smol, *turns, env=env, task=TASK, limits=Limits(observation_tokens=48))
    first, second = observations(episode)
    assert first.startswith("\n<result>From now on") and "<unlock>text</unlock> Opens the door." in first
    assert second == "\n<result>open</result>\n" and episode.reward == 2 and "so on" not in episode.text


async def test_a_native_tool_that_is_added_in_mid_episode_is_described_once(qwen):
    turns = native("find"), native("unlock"), "Done."
    episode, _ = await play(qwen, *turns, env=Searching, task=TASK, calls="auto")
    first, second = observations(episode)
    assert '"name": "unlock", "description": "Opens the door."' in first and "unlock" not in second
    assert episode.reward == 2


@pytest.mark.parametrize("calls, role", [("tags", None), ("tags", "user"), ("auto", None)])
async def test_a_new_tools_description_does_not_push_out_the_result(qwen, calls, role):
    class Finding(Searching):
        observation_role = role

    class GainingNothing(Finding):
        tools = (tool(lambda text: "a key " + "and dust " * 40, name="find"),)

    async def observation(env):
        turns = "<find>a</find>" if calls == "tags" else native("find"), "Done."
        settings = {"calls": calls, "limits": Limits(observation_tokens=30)}
        return observations((await play(qwen, *turns, env=env, task=TASK, **settings))[0])[0]

    announcing, plain = await observation(Finding), await observation(GainingNothing)
    assert "Opens the door." in announcing and "a key and dust" in announcing
    assert abs(announcing.count("dust") - plain.count("dust")) <= 1 < plain.count("dust") < 40


async def test_a_chat_api_is_sent_a_tool_that_is_added_in_mid_episode():
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"text": "a"}'}}
    replies = iter([{"tool_calls": [call]}, "Done."])
    with serve(FakeChat(lambda body: next(replies))) as api:
        async with Engine(api.policy, Searching, calls="auto") as engine:
            await engine.run(TASK)
    sent = [[each["function"]["name"] for each in body["tools"]] for body in api.requests]
    assert sent == [["find"], ["find", "unlock"]]


async def test_native_calls_need_no_tool_on_the_class(qwen):
    class PerTask(Plain):
        async def areset(self, task, *, seed=None):
            prompt = await super().areset(task, seed=seed)
            self.tools = [unlock]
            return prompt

    episode, _ = await play(qwen, native("unlock"), "Done.", env=PerTask, task=TASK, calls="auto")
    assert [each["function"]["name"] for each in episode.tools] == ["unlock"] and episode.reward == 1
    assert "zq" not in qwen.decode(episode.prompt_ids)


async def test_the_hooks_change_how_answers_and_results_are_written(smol):
    class Terse(Thinking):
        tools = (unlock,)

        def expected_turn(self):
            return Turn((*self.tool_stops(), "!"))

        def answer_in(self, action):
            return action.reply.removesuffix("!")

        def result_tags(self, call):
            return "[", "]"

    episode, _ = await play(smol, "<unlock>a</unlock>", "In! And more", env=Terse, task=TASK)
    assert (episode.text, episode.answer) == ("<unlock>a</unlock>[open]In!", "In")


@pytest.mark.parametrize("built_in", [SearchR1, Math, Code, RecSys])
def test_a_built_in_uses_no_private_member_of_its_base(built_in):
    private = {name for name in dir(ToolEnv) if name.startswith("_") and not name.startswith("__")}
    source = inspect.getsource(built_in)
    assert "_bound" in private
    assert [name for name in private if f"self.{name}" in source or f"def {name}(" in source] == []


def test_tools_on_an_agent_are_refused():
    with pytest.raises(InputError, match="`tools` would never be offered"):
        type("Agent", (AgentEnv,), {"tools": [unlock], "solve": lambda self, task, endpoint: 0})


async def test_a_tool_that_is_unlocked_twice_is_offered_once(smol):
    episode, _ = await play(smol, *["<find>a</find>"] * 2, "Done.", env=Searching, task=TASK)
    assert episode.text.count("Opens the door.") == 1 and episode.reward == 2


class LastLine(ToolEnv):
    def answer_in(self, action):
        _, found, answer = action.reply.rpartition("ANSWER:")
        return answer.strip() if found else ""

    async def grade(self, answer):
        return self.task.answer in answer


def test_junk_reaches_the_grade_of_an_environment_that_reads_answers_in_its_own_way():
    class Lenient(LastLine):
        def answer_as_written(self, answer):
            return f"ANSWER: {answer}"

    class Strict(Lenient):
        async def grade(self, answer):
            return answer == self.task.answer

    tasks = [Task(id="1", prompt="Which city?", answer="Corvane")]
    check_env(Strict, tasks)
    with pytest.raises(AssertionError, match="many answers at once"):
        check_env(Lenient, tasks)
    with pytest.raises((InputError, AssertionError), match="override `answer_as_written` too"):
        check_env(LastLine, tasks)


def test_a_built_in_refuses_another_way_to_read_its_answers():
    with pytest.raises(InputError, match="a built-in reads its own answers"):
        make_env(type("Mine", (SearchR1,), {"answer_in": LastLine.answer_in}))
