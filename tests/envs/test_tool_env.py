import pickle
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from rollgym import (
    Code,
    Engine,
    InputError,
    Limits,
    Math,
    ScriptPolicy,
    SearchR1,
    Task,
    ToolEnv,
    ToolError,
    make_env,
    tool,
)
from tests.support.replay import play

TASK = Task(id="1", prompt="What is 2 + 3?", answer="5")


@tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    if a < 0:
        raise ToolError("a must not be negative")
    return a + b


@tool
async def shout(text: str) -> str:
    return text.upper()


class Sums(ToolEnv):
    tools = (add, shout)

    async def grade(self, answer):
        return answer == self.task.answer


NATIVE = [
    '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>',
    '{"arguments": {"a": 5}, "name": "add"}',
    "<think>So.</think>I will add.\n<tool_call>\n<function=add>\n<parameter=a>\n\\boxed{5}",
    '[TOOL_CALLS]add[ARGS]{"a": 5}',
    '<invoke name="add"><parameter name="a">5</parameter></invoke>',
    "[add(a=2, b=3)]",
    '<tool_call>{"id": "1", "name": "add", "args": {"a": 5}}</tool_call>',
    "<|python_tag|>add.call(a=5)",
    "<function_calls>add(a=5)</function_calls>",
    "<start_function_call>call:add{a:5}",
]


class MathWithTools(Math):
    tools = (add,)


@pytest.mark.parametrize("native", NATIVE)
async def test_a_native_call_under_tags_is_a_wrong_call_and_no_answer(smol, native):
    episode, _ = await play(smol, native, "<answer>5</answer>", env=Sums, task=TASK)
    assert "Write it as <add>" in episode.segments[1].text and episode.reward == 1
    assert (episode.metrics["tool_calls"], episode.metrics["tool_errors"]) == (1, 1)
    last, _ = await play(smol, native, env=Sums, task=TASK, limits=Limits(turns=1))
    assert (last.status, last.answer, last.metrics["format_valid"]) == ("truncated", None, 0)


async def test_math_takes_no_box_from_a_native_call(smol):
    episode, _ = await play(smol, NATIVE[2], env=MathWithTools, task=TASK, limits=Limits(turns=1))
    assert (episode.reward, episode.answer) == (0, None)


@pytest.mark.parametrize(
    "reply",
    [
        f"<answer>{NATIVE[1]}</answer>",
        f"<think>{NATIVE[0]}</think>5",
        "The URL is /go?to=add",
        NATIVE[0].replace("add", "subtract"),
        'I called add(2, 3). The record is {"name": "add", "age": 5}.',
    ],
)
async def test_a_reply_that_only_looks_like_a_call_is_an_answer(smol, reply):
    episode, _ = await play(smol, reply, env=Sums, task=TASK)
    assert (episode.status, episode.metrics["format_valid"]) == ("completed", 1)


@pytest.mark.parametrize(
    ("built_in", "options", "row"),
    [
        (Math, {}, {"question": "1+1?", "answer": "2"}),
        (SearchR1, {"retriever": "none"}, {"question": "Where?", "answer": "Corvane"}),
        (Code, {}, {"question": "Print 1.", "input_output": {"inputs": [""], "outputs": ["1"]}}),
    ],
)
async def test_a_subclass_of_a_built_in_has_its_own_forfeit(built_in, options, row):
    env = make_env(type("Strict", (built_in,), {"forfeit_reward": -1}), **options)
    [task] = env.read_tasks([row])
    async with Engine(ScriptPolicy([""]), env, limits=Limits(turns=1)) as engine:
        assert (await engine.run(task)).reward == -1


class Costly(ToolEnv):
    async def grade(self, answer):
        return -1 if answer == self.task.answer else -5


async def test_giving_no_answer_cannot_beat_a_negative_grade():
    class Declared(Costly):
        forfeit_reward = -5

    async def rewards(env):
        policy = ScriptPolicy(["<answer>5</answer>"])
        async with Engine(policy, env) as engine:
            return [(await engine.run(TASK, limits=Limits(tokens=tokens))).reward for tokens in (99, 2)]

    assert await rewards(Declared) == [-1, -5]
    with pytest.raises(InputError, match="Set `forfeit_reward`"):
        await rewards(Costly)
    with pytest.raises(InputError, match="must be a finite number"):
        await rewards(type("Odd", (Costly,), {"forfeit_reward": "low"}))


@pytest.mark.parametrize(
    "call, result",
    [
        ('<add>{"a": 2, "b": 3}</add>', "5"),
        ('<shout> {"a": 2} </shout>', '{"A": 2}'),
        ('<add>{"a": -1}</add>', "Error: a must not be negative"),
        ('<add>{"a": "two"}</add>', "Error: bad arguments for add: Expected `int`"),
        ('<add>{"a": 1, "c": 1}</add>', "Error: bad arguments for add: Object contains unknown field `c`"),
        ("<add>2, 3</add>", "Error: <add> takes a JSON object"),
        ("hi</shout>", "Error: </shout> has no opening tag"),
    ],
)
async def test_a_tag_call_gets_its_result_or_what_was_wrong(smol, call, result):
    episode, _ = await play(smol, call, "<answer>5</answer>", env=Sums, task=TASK)
    assert episode.segments[1].text.startswith(f"\n<result>{result}")
    assert (episode.reward, episode.metrics["tool_errors"]) == (1, result.startswith("Error"))


async def test_the_prompt_describes_the_tools(smol):
    episode, policy = await play(smol, "5", env=Sums, task=TASK)
    prompt = smol.decode(episode.prompt_ids)
    assert "Add two numbers." in prompt and "<shout>text</shout>" in prompt and TASK.prompt in prompt
    assert policy.requests[0].stop == ("</add>", "</shout>", "</answer>")


@pytest.mark.parametrize("last", ["", "<think>5", "<think><answer>5</answer>", "<shout>5</shout>"])
def test_no_answer_scores_zero_without_asking_the_grader(last):
    class Generous(Sums):
        async def grade(self, answer):
            return 1

    with Generous(tasks=[TASK], max_turns=2) as env:
        env.reset()
        env.step("<shout><answer></shout>")
        assert env.step(last)[1] == 0


async def test_a_pool_opens_resources_once_and_closes_them():
    events = []

    class Connected(Sums):
        @dataclass
        class Options:
            size: int = 1

        @classmethod
        @asynccontextmanager
        async def connect(cls, options):
            events.append("open")
            yield [options.size]
            events.append("close")

    spec = make_env(Connected, size="4")
    assert not events
    async with spec.open() as pool:
        assert pool.new().resources is pool.new().resources == [4]
    assert events == ["open", "close"]


def test_a_spec_for_a_users_file_pickles_and_loads(tmp_path):
    (tmp_path / "my_neighbour.py").write_text("VALUE = 3")
    (tmp_path / "json.py").write_text(
        "import json, my_neighbour, rollgym\n"
        "class Mine(rollgym.ToolEnv):\n"
        "    async def grade(self, answer): return json.loads(answer) * my_neighbour.VALUE\n"
    )
    spec = pickle.loads(pickle.dumps(make_env(f"{tmp_path}/json.py:Mine")))
    with spec.env_class(tasks=[{"question": "?"}]) as env:
        env.reset()
        assert env.step("2")[1] == 6


@pytest.mark.parametrize(
    "name, message",
    [
        ("search", "no environment 'search': use search-r1"),
        ("nowhere.py:Env", "nowhere.py: no such file"),
        ("no_such_module:Env", "no module 'no_such_module'"),
        ("json:Env", "json has no class 'Env'"),
        ("json:JSONDecoder", "not a subclass of rollgym.Env"),
        ("rollgym:ToolEnv", "does not define grade"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        make_env(name).read_tasks([])
