import asyncio
import json

import pytest
from aiohttp import web

from rollgym import (
    ChatModel,
    Engine,
    InputError,
    Limits,
    Observation,
    Rendered,
    Sampling,
    Scorer,
    ServerError,
    Task,
    ToolEnv,
    Trajectory,
    Turn,
    tool,
)
from rollgym.trainers.outcome import tokens_of
from rollgym.trainers.player import Player
from tests.support import CORPUS, QUESTIONS, TASK, read_run, search_env, trainer_settings, write_rows
from tests.support.chat import FakeChat, call, refusal, turns
from tests.support.serving import free_port, serve, until

OWNERS = ["openai", "sglang", "vllm"]
SEARCHER = turns("<search>Vessany</search><information>Paris", "<answer>Corvane</answer> or Paris")


class Plain(ToolEnv):
    async def grade(self, answer):
        return float(answer == "Corvane")


async def play(api, env=None, task=TASK, **settings):
    async with Engine(ChatModel(api.base, patience=0), env or search_env(), **settings) as engine:
        return await engine.run(task)


def written(episode):
    return [segment.text for segment in episode.segments if segment.origin == "policy"]


@pytest.mark.parametrize("owner", OWNERS)
async def test_turns_end_at_their_tags_and_only_a_server_that_names_its_stop_gets_stops(chat, owner):
    api = chat(SEARCHER, owner)
    episode = await play(api)
    assert written(episode) == ["<search>Vessany</search>", "<answer>Corvane</answer>"]
    assert (episode.reward, episode.prompt_ids, episode.response_ids) == (1, [], [])
    assert ["stop" in body for body in api.requests] == [owner != "openai"] * 2
    _, searched, found = api.requests[1]["messages"]
    assert searched == {"role": "assistant", "content": "<search>Vessany</search>"}
    assert found["role"] == "user" and "<information>Doc 1" in found["content"]


@pytest.mark.parametrize("owner", OWNERS)
async def test_a_tag_that_the_model_left_open_stays_open(chat, owner):
    episode = await play(chat(turns("<answer>Corvane"), owner), limits=Limits(turns=1))
    assert (episode.reward, episode.text, episode.segments[0].finish) == (0, "<answer>Corvane", "eos")


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize(("cap", "outcome"), [(15, (0, "tokens")), (23, (0, "tokens")), (26, (1, None))])
async def test_a_turn_cut_by_length_counts_only_if_its_tag_was_closed(chat, owner, cap, outcome):
    api = chat(turns("<answer>Corvane</answer> and more"), owner)
    episode = await play(api, limits=Limits(turn_tokens=cap))
    assert (episode.reward, episode.reason) == outcome


async def test_a_fifth_stop_still_ends_the_turn(chat):
    class Many(Plain):
        async def areset(self, task, *, seed=None):
            return Observation("?", Turn(("</a>", "</b>", "</c>", "</d>", "</answer>")))

    episode = await play(chat(turns("<answer>Corvane</answer><a></a>"), "vllm"), Many)
    assert (episode.reward, episode.text) == (1, "<answer>Corvane</answer>")


@pytest.mark.parametrize("fault", ["hides the match", "refuses stops"])
async def test_a_proxy_that_spoils_stops_gets_no_more_of_them(chat, fault):
    def say(body):
        refused = fault == "refuses stops" and "stop" in body
        return refusal("Unsupported parameter: 'stop'") if refused else SEARCHER(body)

    api = chat(say, "vllm")
    api.names_stop = None
    assert (await play(api)).reward == 1
    assert ["stop" in body for body in api.requests] == [True, False, False]


@pytest.mark.parametrize("owner", OWNERS)
async def test_a_tag_in_a_thought_neither_ends_the_turn_nor_counts(chat, owner):
    thought = "Say </think><answer>Corvane</answer>"
    api = chat(turns({"reasoning_content": thought, "content": "<answer>Paris</answer>"}), owner)
    episode = await play(api)
    assert (episode.reward, episode.answer) == (0, "paris") and episode.text.startswith("<think>Say")
    cut = await play(api, limits=Limits(turn_tokens=len(thought)))
    assert (cut.reward, cut.answer, cut.reason) == (0, None, "tokens")


async def test_a_thought_may_be_named_reasoning_and_is_not_sent_back_without_calls(chat):
    api = chat(turns({"reasoning": "Hm.", "content": "<search>x</search>"}, "<answer>Corvane</answer>"))
    assert written(await play(api))[0] == "<think>Hm.</think><search>x</search>"
    assert api.requests[1]["messages"][1] == {"role": "assistant", "content": "<search>x</search>"}


@tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


class Adding(Plain):
    tools = (add,)


CALLS = [call("add", '{"a": 1, "b": 2}', signature="s"), call("add", '{"a": 1,', "c2")]
CALLER = turns({"reasoning_content": "Add.", "tool_calls": CALLS}, "Corvane")


async def test_structured_calls_are_run_answered_by_id_and_stored(chat):
    api = chat(CALLER)
    episode = await play(api, Adding, calls="auto")
    assert (episode.reward, episode.metrics["tool_calls"], episode.metrics["tool_errors"]) == (1, 2, 1)
    assert api.requests[0]["tools"][0]["function"]["parameters"] == add.schema
    _, turn, right, wrong = api.requests[1]["messages"]
    assert (turn["reasoning_content"], turn["tool_calls"][0]) == ("Add.", CALLS[0])
    assert right == {"role": "tool", "content": "3", "tool_call_id": "c1"}
    assert wrong["tool_call_id"] == "c2" and "valid JSON" in wrong["content"]
    assert Trajectory.from_json(episode.to_json()).segments[0].tool_calls[0].arguments == {"a": 1, "b": 2}


async def test_worked_examples_and_results_in_other_roles_make_a_valid_history(chat):
    class AsUser(Adding):
        observation_role = "user"

    class AsTool(Adding):
        observation_role = "tool"

    examples = await play(chat(lambda body: "<answer>Corvane</answer>"), search_env(examples=2), calls="auto")
    as_user = await play(chat(CALLER), AsUser, calls="auto")
    as_tool = await play(chat(turns('<add>{"a": 1, "b": 2}</add>', "Corvane")), AsTool)
    assert (examples.reward, as_user.reward, as_tool.reward) == (1, 1, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tokenizer": "bytes"}, "no use for a tokenizer"),
        ({"limits": Limits(tokens=9)}, "--max-tokens"),
        ({"limits": Limits(context=9)}, "--max-context"),
        ({"limits": Limits(prompt_tokens=9)}, "--max-prompt-tokens"),
        ({"limits": Limits(overlong="left")}, "overlong"),
        ({"env": search_env(preset="paper")}, "observation_tokens=500"),
        ({"sampling": Sampling(top_k=5)}, "top_k"),
        ({"sampling": Sampling(extra={"min_p": 0.1})}, "ChatModel"),
        ({"template_args": {"enable_thinking": False}}, "template arguments"),
        ({"calls": "hermes"}, "tags or auto"),
        ({"scorer": Scorer(len), "step_beam": 2}, "search steps"),
    ],
)
async def test_what_the_api_cannot_honour_is_refused_at_start_up(chat, settings, cause):
    api = chat(SEARCHER)
    with pytest.raises(InputError, match=cause):
        await Engine(api.policy, **{"env": search_env(), **settings}).__aenter__()
    assert not api.requests


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (Observation(Rendered("?")), "rendered prompt"),
        (Observation("?", prefill="<think>"), "prefill"),
        (Observation("?", Turn(choices="items")), "constrain"),
    ],
)
async def test_a_prompt_that_the_api_cannot_take_is_refused_before_a_request(chat, prompt, cause):
    class Odd(Plain):
        async def areset(self, task, *, seed=None):
            return prompt

    api = chat(SEARCHER)
    with pytest.raises(InputError, match=cause):
        await play(api, Odd)
    assert not api.requests


async def test_one_episodes_own_settings_are_refused_too(chat):
    async with Engine(chat(SEARCHER).policy, search_env()) as engine:
        for settings in ({"limits": Limits(tokens=9)}, {"sampling": Sampling(top_k=2)}):
            with pytest.raises(InputError, match="chat API"):
                await engine.run(TASK, **settings)


async def test_sampling_is_sent_in_full_to_a_server_that_has_defaults_of_its_own(chat):
    api = chat(SEARCHER, "vllm")
    await play(api, sampling=Sampling(top_k=5), template_args={"enable_thinking": False}, seed=1)
    wanted = {"top_k": 5, "top_p": 1, "temperature": 1, "chat_template_kwargs": {"enable_thinking": False}}
    assert api.requests[0].items() >= (wanted | {"repetition_penalty": 1}).items()
    assert (api.requests[0]["presence_penalty"], api.requests[0]["frequency_penalty"]) == (0, 0)
    assert api.requests[0]["seed"] != api.requests[1]["seed"]
    plain = chat(SEARCHER)
    await play(plain)
    assert plain.requests[0].keys() == {"model", "messages", "temperature"}


async def test_a_wrong_or_missing_model_and_a_server_without_a_call_parser_are_refused(chat):
    sglang = chat(SEARCHER, "sglang", settings={"tool_call_parser": None})
    for model, calls, cause in [
        (ChatModel(sglang.base, "other"), "tags", "serves m, not other"),
        (ChatModel(sglang.base), "auto", "--tool-call-parser"),
        (ChatModel(chat(SEARCHER, models=["a", "b"]).base), "tags", "lists a, b; name the model"),
        (ChatModel(sglang.url), "tags", "ends in /v1"),
        (ChatModel(f"http://127.0.0.1:{free_port()}/v1", "m", patience=0), "tags", "cannot reach"),
    ]:
        with pytest.raises(InputError, match=cause):
            await Engine(model, search_env(), calls=calls).__aenter__()


async def test_an_api_without_a_list_of_models_plays_a_named_one():
    class Bare(FakeChat):
        async def handle(self, request):
            return refusal("no route", 501) if request.method == "GET" else await super().handle(request)

    with serve(Bare(SEARCHER)) as api:
        async with Engine(ChatModel(api.base, "any"), search_env()) as engine:
            assert (await engine.run(TASK)).reward == 1


async def test_the_limit_goes_under_the_name_that_the_api_asks_for(chat):
    api = chat(lambda body: refusal("Use 'max_completion_tokens'") if "max_tokens" in body else "x" * 99)
    assert len((await play(api, limits=Limits(turn_tokens=9))).text) == 9


def reply(reason, text="<answer>Corvane</answer>", **more):
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": reason}], **more})


async def test_an_api_that_ignores_the_limit_stops_the_run(chat):
    api = chat(lambda body: reply("stop", usage={"prompt_tokens": 1, "completion_tokens": 10}))
    with pytest.raises(ServerError, match="wrote 10 tokens"):
        await play(api, limits=Limits(turn_tokens=9))


async def test_a_full_context_truncates_and_the_room_that_is_left_is_used(chat):
    full = "This model's maximum context length is 99 tokens. Lower 'max_tokens' or 'max_completion_tokens'."
    api = chat(lambda body: refusal(full) if "max_tokens" in body or body["messages"][1:] else SEARCHER(body))
    episode = await play(api, limits=Limits(turn_tokens=999))
    assert (episode.status, episode.reason, len(episode.segments)) == ("truncated", "context", 1)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: refusal("slow down", 429, **{"Retry-After": "0"}), "slow down"),
        (lambda: refusal("overloaded", 200), "overloaded"),
        (lambda: reply("abort"), "'abort'"),
        (lambda: reply("content_filter"), "content filter"),
        (lambda: web.Response(text='{"choices": ['), "broken"),
    ],
)
async def test_a_fault_fails_the_episode_and_is_never_graded(chat, fault, cause):
    episode = await play(chat(lambda body: fault()))
    assert (episode.status, episode.reward) == ("failed", None) and cause in episode.reason


async def test_half_a_character_in_a_reply_can_be_stored(chat):
    episode = await play(chat(lambda body: reply("length", "a\ud83d")))
    assert Trajectory.from_json(episode.to_json()).text == "a\ufffd"


async def test_an_abort_drops_the_request_and_the_episode_goes_on_elsewhere(chat):
    async def say(body):
        await until(lambda: len(api.requests) != 2)
        return CALLER(body)

    api = chat(say)
    async with Engine(api.policy, Adding, calls="auto") as engine:
        playing = asyncio.create_task(engine.run(TASK, should_abort=lambda: len(api.requests) == 2))
        await until(playing.done)
    async with Engine(api.policy, Adding, calls="auto") as engine:
        episode = await engine.run(TASK, resume=Trajectory.from_json(playing.result().to_json()))
    assert (playing.result().status, episode.reward) == ("aborted", 1)
    assert len(api.requests) == 3 and api.requests[1] == api.requests[2]


async def test_trainers_refuse_a_chat_api_and_its_episodes(chat):
    api = chat(turns("\\boxed{1}"))
    with pytest.raises(InputError, match="no token ids to train on"):
        tokens_of(await play(api, Plain, Task(id="1", prompt="?")), 0)
    config = trainer_settings({"env": "search-r1", "options": {"retriever": "none"}})
    with pytest.raises(InputError, match="no ids to train on"):
        await Player(*config, api.policy, None).open()


def test_a_run_resumes_and_is_read_by_every_command_and_holds_no_key(chat, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLGYM_API_KEY", "sk-secret")
    api = chat(lambda body: refusal("bad key sk-secret", 401) if api.requests[6:] else SEARCHER(body))
    run, tokens = tmp_path / "chat", tmp_path / "tokens"
    common = ["run", "search-r1", "--tasks", QUESTIONS, "--set", f"retriever={CORPUS}", "--limit", 3, "-n", 2]
    command = [*common, "--policy", api.policy, "--out", run, "--concurrency", 1]
    status, _, err = cli(*command)
    assert status and "ROLLGYM_API_KEY" in err and "sk-secret" not in err and len(read_run(run)) == 3
    api.say = SEARCHER
    assert "model was" in cli(*command, "--model", "other")[2]
    assert cli(*command)[0] == 0 and len(read_run(run)) == 6 and len(api.requests) == 13
    assert set(api.keys) == {"Bearer sk-secret"}
    assert not any(b"sk-secret" in path.read_bytes() for path in run.iterdir())

    spent = json.loads((run / "summary.json").read_text())["per_episode"]
    assert spent["sampled_tokens"] == 42 + 33 and spent["prompt_tokens"] > 999
    assert "observation_tokens" not in spent
    script = write_rows(tmp_path / "s.jsonl", [{"response": "<answer>no</answer>"}])
    assert cli(*common, "--policy", f"script:{script}", "--out", tokens)[0] == 0
    status, out, _ = cli("report", tokens, run, "--html", tmp_path / "page.html")
    assert status == 0 and "paired" in out and "Vessany" in (tmp_path / "page.html").read_text()
    (tmp_path / "score.py").write_text("def steps(transcript):\n    return len(transcript.steps)\n")
    status, out, _ = cli("best-of", run, "--scorer", f"{tmp_path}/score.py:steps")
    assert status == 0 and "150" in out

    assert cli("regrade", run, "--out", tmp_path / "again")[0] == 0
    assert read_run(tmp_path / "again") == read_run(run) and len(api.requests) == 13

    assert cli("export", run, "--as", "messages", "--out", tmp_path / "m.jsonl")[0] == 0
    messages = json.loads((tmp_path / "m.jsonl").read_text().splitlines()[0])["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    status, _, err = cli("export", run, "--out", tmp_path / "ids.jsonl")
    assert status and "--as messages" in err and not (tmp_path / "ids.jsonl").exists()
    status, out, err = cli("audit", run)
    assert "unchecked" in out + err and "passed" not in out


def test_an_export_has_the_tools_and_the_structured_calls(chat, cli, tmp_path):
    api = chat(turns({"tool_calls": [call("search", '{"query": "Orrin"}')]}, "<answer>Sable</answer>"))
    command = ["run", "search-r1", "--tasks", QUESTIONS, "--set", f"retriever={CORPUS}", "--limit", 1]
    assert cli(*command, "--calls", "auto", "--policy", api.policy, "--out", tmp_path / "run")[0] == 0
    assert cli("export", tmp_path / "run", "--as", "messages", "--out", tmp_path / "m.jsonl")[0] == 0
    row = json.loads((tmp_path / "m.jsonl").read_text())
    _, calling, result, _ = row["messages"]
    assert calling["tool_calls"][0]["function"] == {"name": "search", "arguments": {"query": "Orrin"}}
    assert result["role"] == "tool" and row["tools"] == api.requests[0]["tools"]
