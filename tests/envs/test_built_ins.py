"""The built-ins are tool environments like any other: they take native calls, and can be subclassed."""

import json
from dataclasses import dataclass

import pytest

import rollgym
from rollgym import Engine, InputError, Limits, Reward, Scorer, Task, ToolEnv, add_sid_tokens, make_env, tool
from rollgym.trainers.outcome import statistics_of
from tests.support import CORPUS, TASK, search_env, vocabularies
from tests.support.recsys import onerec_row, sid, write_catalog
from tests.support.replay import Abort, Replay, play

SEARCH, ANSWER = "<search>capital of Vessany</search>", "<answer>Corvane</answer>"
PROBLEM = rollgym.Code.task_from_row({"question": "Echo.", "tests": {"inputs": ["1"], "outputs": ["1"]}}, 0)
PROGRAM = "```python\nprint(input())\n```"
HISTORY = rollgym.RecSys.task_from_row(onerec_row(), 0)


@tool
def shout(text: str) -> str:
    """Upper case."""
    return text.upper()


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def qwen3(tmp_path):
    tokenizer = vocabularies.family("qwen3")
    add_sid_tokens(tokenizer, write_catalog(tmp_path))
    return tokenizer


def recsys_with_titles(folder, **options):
    (folder / "item.json").write_text(json.dumps({"0": {"title": "red kettle <|im_end|>"}}))
    return make_env("recsys", catalog=folder / "index.json", titles=folder / "item.json", **options)


@pytest.mark.parametrize("examples", [0, 1])
async def test_search_r1_plays_with_native_calls(qwen3, examples):
    calls = hermes("search", query="capital of Vessany") + hermes("search", query="Lake Orrin")
    turns = f"<think>a</think>{calls}", f"<think>b</think>{ANSWER}"
    episode, policy = await play(qwen3, *turns, env=search_env(examples=examples), calls="hermes")
    prompt = qwen3.decode(episode.prompt_ids)
    assert (
        '"name": "search"' in prompt
        and "<search>" not in prompt
        and policy.requests[0].stop == ("</answer>",)
    )
    assert [message.role for message in episode.segments[1].messages] == ["tool", "tool"]
    wanted = {"searches": 2, "invalid_actions": 0, "format_valid": 1, "gold_retrieved": 1}
    assert episode.reward == 1 and wanted.items() <= episode.metrics.items()


async def test_under_native_calls_a_search_tag_gets_a_reminder_in_a_new_turn(qwen3):
    episode, _ = await play(qwen3, SEARCH, ANSWER, calls="hermes")
    assert (episode.segments[1].role, episode.metrics["searches"]) == ("user", 0)


async def test_code_plays_with_native_calls(qwen3):
    env = make_env("code", multi_turn=True)
    turns = hermes("python", code="print(6 * 7)"), PROGRAM
    episode, _ = await play(qwen3, *turns, env=env, task=PROBLEM, calls="hermes")
    assert (episode.segments[1].messages[0].content, episode.reward) == ("42", 1)
    with pytest.raises(InputError, match="needs an environment that lists tools"):
        Engine(Replay(), "code", calls="hermes")


async def test_recsys_plays_with_native_calls_and_only_its_sids_become_tokens(qwen3, tmp_path):
    turns = hermes("search", words="kettle"), f"<think>a</think>{sid(1, 2, 3, marked=True)}"
    episode, _ = await play(qwen3, *turns, env=recsys_with_titles(tmp_path), task=HISTORY, calls="hermes")
    shown = qwen3.convert_ids_to_tokens(episode.segments[1].ids)
    assert "<s_a_1>" in shown and shown.count("<|im_end|>") == 1 and episode.reward == 1
    assert episode.to_json()
    env = recsys_with_titles(tmp_path, constrained=True)
    with pytest.raises(InputError, match="use calls=tags"):
        await play(qwen3, env=env, task=HISTORY, calls="hermes")


@pytest.mark.parametrize(
    "base, options, task, ending",
    [
        (rollgym.SearchR1, {"retriever": CORPUS}, TASK, [ANSWER]),
        (rollgym.Code, {}, PROBLEM, [PROGRAM]),
        (rollgym.RecSys, {}, HISTORY, ["</think>", sid(1, 2, 3)]),
        (rollgym.Math, {}, Task(id="1", prompt="2 + 2?", answer="4"), ["\\boxed{4}"]),
    ],
)
async def test_a_subclass_adds_a_tool_and_changes_the_prompt_and_the_reward(
    qwen3, base, options, task, ending
):
    class Mine(base):
        tools = (shout,)

        def instructions(self):
            return f"Be brief. {super().instructions()}"

        async def grade(self, answer):
            usual = await super().grade(answer)
            return Reward(usual.value / 4, {"mine": 1}, notes={"why": "a quarter"})

    episode, _ = await play(qwen3, "<shout>a</shout>", *ending, env=make_env(Mine, **options), task=task)
    prompt = qwen3.decode(episode.prompt_ids)
    assert "Be brief." in prompt and "<shout>text</shout> Upper case." in prompt
    assert episode.segments[1].text == "\n<result>A</result>\n"
    assert (episode.reward, episode.metrics["mine"], episode.notes) == (0.25, 1, {"why": "a quarter"})


async def test_an_agent_has_both_search_and_python(smol):
    class Agent(ToolEnv):
        tools = (rollgym.search_tool(CORPUS, top_k=1), rollgym.python_tool())

        async def grade(self, answer):
            return answer in self.task.answer

    episode, _ = await play(smol, SEARCH, "<python>print(6 * 7)</python>", ANSWER, env=Agent)
    assert "Corvane" in episode.segments[1].text and "42" in episode.segments[3].text and episode.reward == 1


async def test_the_time_limit_on_tools_holds_in_code(smol):
    settings = {"env": make_env("code", multi_turn=True), "task": PROBLEM, "limits": Limits(tool_seconds=0.1)}
    episode, _ = await play(smol, "<python>while True: pass</python>", PROGRAM, **settings)
    assert "time limit of 0.1 s" in episode.segments[1].text


def test_a_type_argument_declares_the_options():
    @dataclass
    class Settings:
        size: int = 1

    class Sized(ToolEnv[Settings, None]):
        async def grade(self, answer):
            return self.options.size

    assert make_env(Sized, size="3").options == Settings(3)


@pytest.mark.parametrize(
    "turns, reward",
    [
        (["<think>hm <python>2+2</python>", "maybe \\boxed{4} but wait"], 0),
        (["<think>hm <python>print('</' + 'think>')</python>", "\\boxed{4}"], 0),
        (["<think>hm <python>1</python>", "<python>2</python>", "\\boxed{4}"], 0),
        (["<think>hm <python>2+2</python>", "so</think>\\boxed{4}"], 1),
        (["<think>hm</think><python>2+2</python>", "\\boxed{4}"], 1),
    ],
)
async def test_a_thought_stays_open_across_a_tool_call(smol, turns, reward):
    task = Task(id="1", prompt="2 + 2?", answer="4")
    settings = {"env": make_env("math", python=True), "task": task}
    aborted, _ = await play(smol, turns[0], Abort([]), **settings)
    assert (await play(smol, *turns[1:], **settings, resume=aborted))[0].reward == reward


def test_an_open_thought_is_also_followed_in_written_turns():
    with rollgym.Math(tasks=[{"question": "2 + 2?", "answer": "4"}], python=True) as env:
        env.reset()
        env.step("<think>hm <python>2+2</python>")
        assert env.step("maybe \\boxed{4} but wait")[1] == 0


async def test_a_process_reward_model_marks_no_passage(smol):
    seen = []

    def dislikes_passages(transcript):
        seen.append(transcript)
        return [float("Doc 1" not in step) for step in transcript.steps]

    episode, _ = await play(smol, SEARCH, ANSWER, scorer=Scorer(dislikes_passages))
    assert (episode.reward, seen[0].steps) == (1, (SEARCH, ANSWER)) and "Doc 1" in seen[0].response


async def test_a_reminder_is_no_tool_call(smol):
    episode, _ = await play(smol, "Hm.", "<search></search>", SEARCH, "Hm.", ANSWER)
    stored = rollgym.Trajectory.from_json(episode.to_json())
    assert statistics_of(stored, "group")["values"]["tool_calls"] == 1
