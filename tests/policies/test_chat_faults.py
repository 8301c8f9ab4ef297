"""Whose fault each odd reply of a chat API is. The replies have the forms that the named services give."""

import json

import pytest
from aiohttp import web

from rollgym import ChatModel, Engine, Limits, Observation, ServerError, Trajectory, Turn
from tests.policies.test_chat import CALLS, OWNERS, SEARCHER, Adding, Plain, play, written
from tests.support import TASK, search_env
from tests.support.chat import call, error, refusal, turns

ANSWER = "<answer>Corvane</answer>"


def choice(reason, message=None, usage=None, **fields):
    given = {"finish_reason": reason, **fields} | ({} if message is None else {"message": message})
    return web.json_response({"choices": [given], "usage": usage})


def counts(prompt, completion, total=None):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def routed(status, message, **fields):
    """A provider's error, as OpenRouter wraps it."""
    raw = json.dumps({"error": {"message": message, **fields}})
    return error(status, "Provider returned error", code=status, metadata={"raw": raw})


def after_a_search(reply):
    return lambda body: reply() if body["messages"][1:] else SEARCHER(body)


REFUSED = {
    "Groq's 413": (
        lambda: error(413, "Over the context size per minute", code="rate_limit_exceeded"),
        "account",
    ),
    "a proxy's 413": (lambda: web.Response(status=413, text="<h1>Request Entity Too Large</h1>"), "proxy"),
    "a filter": (lambda: choice("content_filter", {"content": ANSWER}), "filter"),
    "Gemini's filter": (lambda: choice("content_filter: PROHIBITED_CONTENT"), "prohibited_content"),
    "a routed filter": (lambda: choice("error", {}, native_finish_reason="SAFETY"), "filter"),
    "moderation": (lambda: error(403, "No.", metadata={"flagged_input": "context length"}), "filter"),
    "Azure's filter": (lambda: error(400, "No.", code="content_filter"), "filter"),
    "a spent quota": (lambda: error(429, "Pay.", code="insufficient_quota"), "quota"),
    "a routed quota": (lambda: routed(429, "Pay.", type="insufficient_quota"), "quota"),
    "no credits": (lambda: error(402, "Insufficient credits", code=402), "quota"),
    "no credits in a 200": (lambda: error(200, "Insufficient credits", code=402), "quota"),
}


@pytest.mark.parametrize(("reply", "cause"), REFUSED.values(), ids=REFUSED)
async def test_what_no_further_try_would_mend_fails_one_episode_at_once(chat, reply, cause):
    api = chat(lambda body: SEARCHER(body) if api.requests[1:] else reply())
    async with Engine(api.policy, search_env()) as engine:
        [failed] = await engine.group(TASK, 1)
        assert (failed.status, failed.fault, len(api.requests)) == ("failed", "setup", 1)
        assert cause in failed.reason and (await engine.run(TASK)).reward == 1


@pytest.mark.parametrize(
    "reply", [lambda: error(200, "Odd.", code=400), lambda: refusal("Odd."), lambda: refusal("Odd.", 403)]
)
async def test_another_refusal_stops_the_run_only_if_the_api_has_never_answered(chat, reply):
    api = chat(lambda body: reply())
    with pytest.raises(ServerError, match="Odd"):
        await play(api)
    later = await play(chat(after_a_search(reply)))
    assert (later.fault, len(api.requests)) == ("setup", 1) and "Odd" in later.reason


OUTAGES = {
    "no token": lambda: choice("stop", {"content": None}, counts(9, 0)),
    "no message and no counts": lambda: choice("stop"),
    "no replica for that context": lambda: refusal("No replica for the requested context length", 503),
    "no memory for that context": lambda: refusal("no KV cache for context size 32768: out of memory", 500),
    "a 502 in a 200": lambda: error(200, "Down.", code=502),
    "an error in the choice": lambda: choice("stop", {"content": "Paris"}, error={"message": "Lost."}),
    "a rate limit in words of length": lambda: refusal("Too many input tokens this minute", 429),
    "Gemini's quota for a minute": lambda: web.json_response(
        [{"error": {"code": 429, "message": "You exceeded your current quota"}}], status=429
    ),
}


@pytest.mark.parametrize("reply", OUTAGES.values(), ids=OUTAGES)
async def test_an_outage_is_tried_again(chat, reply):
    api = chat(lambda body: ANSWER if api.requests[1:] else reply())
    assert (await play(api)).reward == 1


async def test_a_model_that_ends_its_turn_at_once_is_graded(chat):
    api = chat(lambda body: choice("stop", {"content": None}, counts(9, 1)))
    episode = await play(api, Plain)
    assert (episode.status, episode.reward, len(api.requests)) == ("completed", 0, 1)


FULL = {
    "OpenRouter": lambda: routed(400, "prompt is too long: 9 tokens > 8 maximum"),
    "in a 200": lambda: error(200, "No.", code=400, metadata={"error_type": "context_length_exceeded"}),
    "Cerebras": lambda: web.json_response({"message": "Current length is 9 while limit is 8"}, status=400),
    "in a 500": lambda: refusal("the request exceeds the available context size", 500),
    "in a request to reduce it": lambda: refusal("Please reduce the length of the messages."),
    "in a 413": lambda: refusal("This model's maximum context length is 8 tokens", 413),
    "while writing": lambda: choice("model_length", {"content": "Hm"}),
}


@pytest.mark.parametrize("reply", FULL.values(), ids=FULL)
async def test_a_full_context_is_known_in_each_services_words(chat, reply):
    episode = await play(chat(after_a_search(reply)))
    assert (episode.status, episode.reason, episode.reward) == ("truncated", "context", 0)


@pytest.mark.parametrize("cap", [None, 500])
@pytest.mark.parametrize(("window", "reason"), [(None, "tokens"), (9000, "tokens"), (2000, "context")])
async def test_the_apis_own_cap_is_told_from_the_end_of_its_context(chat, cap, window, reason):
    api = chat(lambda body: choice("length", {"content": "Hm"}, counts(1900, 100)), window=window)
    assert (await play(api, Plain, limits=Limits(turn_tokens=cap))).reason == reason


class Brief(Plain):
    """Has a limit of its own on a turn, so it reads one that is cut."""

    async def areset(self, task, *, seed=None):
        return Observation("?", Turn(max_tokens=100))


CUT = {
    "by thoughts counted apart": (lambda: choice("length", {"content": "Hm"}, counts(9, 2, 109)), 100),
    "by thoughts alone": (lambda: choice("length", {}, counts(9, None, 109)), 100),
    "before a visible token": (
        lambda: refusal("Could not finish the message because max_tokens or model output limit was reached."),
        None,
    ),
}


@pytest.mark.parametrize(("reply", "tokens"), CUT.values(), ids=CUT)
async def test_a_turn_whose_thought_spent_the_limit_is_cut_by_that_limit(chat, reply, tokens):
    api = chat(lambda body: reply())
    episode = await play(api, Plain, limits=Limits(turn_tokens=100))
    [turn] = episode.segments
    assert (episode.reason, episode.reward, turn.usage and turn.usage.completion_tokens) == (
        "tokens",
        0,
        tokens,
    )
    assert (await play(api, Brief)).status == "completed"


async def test_thoughts_that_an_api_keeps_outside_its_limit_are_counted(chat):
    api = chat(lambda body: choice("stop", {"content": ANSWER}, counts(9, 5, 509)))
    episode = await play(api, limits=Limits(turn_tokens=100))
    assert (episode.reward, episode.segments[0].usage.completion_tokens) == (1, 500)


BAD_CALLS = {
    "Groq": lambda: error(400, "Against the usage policy", code="tool_use_failed", failed_generation=ANSWER),
    "Gemini": lambda: choice("function_call_filter: MALFORMED_FUNCTION_CALL", usage=counts(9, 0)),
    "Gemini through OpenRouter": lambda: choice("error", {}, native_finish_reason="MALFORMED_FUNCTION_CALL"),
    "Ollama": lambda: refusal("error parsing tool call: raw='context length'", 500),
}


@pytest.mark.parametrize("reply", BAD_CALLS.values(), ids=BAD_CALLS)
async def test_a_call_that_the_api_rejects_is_the_models_bad_call(chat, reply):
    api = chat(lambda body: "Corvane" if body["messages"][1:] else reply())
    episode = await play(api, Adding, calls="auto")
    assert (episode.reward, episode.metrics["tool_calls"], episode.metrics["tool_errors"]) == (1, 1, 1)
    _, (_, turn, result) = (body["messages"] for body in api.requests)
    assert turn["content"] and result["content"].startswith("Error: ")
    assert Trajectory.from_json(episode.to_json()).segments[0].tool_calls[0].error
    assert (await play(chat(lambda body: reply()), Adding, calls="auto", limits=Limits(turns=2))).reward == 0


@pytest.mark.parametrize("reply", [lambda: {"tool_calls": CALLS}, *BAD_CALLS.values()])
async def test_a_structured_call_under_tags_is_a_bad_call(chat, reply):
    api = chat(lambda body: ANSWER if body["messages"][1:] else reply())
    episode = await play(api, Adding)
    assert (episode.reward, episode.metrics["tool_errors"]) == (1, 1)
    assert "tags" in api.requests[1]["messages"][2]["content"]


async def test_a_call_may_finish_as_tool_call(chat):
    made = {"tool_calls": [call("add", '{"a": 1, "b": 2}')]}
    api = chat(lambda body: "Corvane" if body["messages"][1:] else choice("tool_call", made))
    episode = await play(api, Adding, calls="auto")
    assert (episode.reward, episode.metrics["tool_calls"], episode.metrics["tool_errors"]) == (1, 1, 0)


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize(("quoted", "given", "reward"), [("Paris", "Corvane", 1), ("Corvane", "Paris", 0)])
async def test_a_tag_in_a_thought_inside_the_text_ends_no_turn(chat, owner, quoted, given, reward):
    thought = f"<think>Maybe <search>x</search>, or <answer>{quoted}</answer>?"
    whole = f"{thought}</think><answer>{given}</answer>"
    episode = await play(chat(turns(f"{whole} Bye."), owner))
    assert (written(episode), episode.reward) == ([whole], reward)
    cut = await play(chat(turns(f"<think>{ANSWER}? Or not.</think>"), owner), limits=Limits(turn_tokens=35))
    assert (cut.reason, cut.reward) == ("tokens", 0)


@pytest.mark.parametrize("owner", OWNERS)
async def test_a_model_that_leaves_its_thought_open_still_calls_and_answers(chat, owner):
    api = chat(turns("<think>Hm. <search>Vessany</search>" + " so" * 99, f"<think>{ANSWER}"), owner)
    assert (await play(api, limits=Limits(turn_tokens=99))).reward == 1


async def test_a_server_keeps_its_stops_while_thoughts_quote_no_tag(chat):
    api = chat(turns("<think>Hm.</think><search>x</search>", f"<think>So.</think>{ANSWER}"), "sglang")
    assert (await play(api)).reward == 1 and ["stop" in body for body in api.requests] == [True, True]
    assert api.requests[1]["messages"][1]["content"] == "<think>Hm.</think><search>x</search>"


async def test_an_api_that_wants_every_thought_back_gets_them(chat):
    script = turns(
        {"reasoning_content": "First.", "content": "Hm."},
        {"reasoning_content": "", "tool_calls": [call("search", '{"query": "x"}')]},
        ANSWER,
    )

    def say(body):
        if all(turn.get("reasoning_content") for turn in body["messages"] if turn["role"] == "assistant"):
            return script(body)
        return refusal("The reasoning_content in the thinking mode must be passed back to the API.")

    api = chat(say)
    async with Engine(ChatModel(api.base), search_env(), calls="auto") as engine:
        assert (await engine.run(TASK)).reward == 1
    assert [turn["reasoning_content"] for turn in api.requests[-1]["messages"][1::2]] == ["First.", " "]
    assert len(api.requests) == 4
