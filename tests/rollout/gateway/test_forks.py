"""Which requests go on from stored ids, and why the others begin a sequence."""

import asyncio
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgym import Generation
from tests.support.agents import ADD, ASK, Puppet, call, causes, chat, counting, play, results, turn

MORE = {"role": "user", "content": "Go on."}


def without_thought(message):
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def with_calls(message, change):
    return message | {"tool_calls": [change(made) for made in message["tool_calls"]]}


def respaced(message):
    def respace(made):
        arguments = dict(reversed(json.loads(made["function"]["arguments"]).items()))
        return made | {"function": made["function"] | {"arguments": json.dumps(arguments, indent=1)}}

    return with_calls(message, respace)


def thought_in_text(message):
    text = f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content'] or ''}"
    return without_thought(message) | {"content": text}


def other_ids(message):
    return with_calls(message, lambda made: made | {"id": f"my{made['id']}"})


def other_arguments(message):
    return with_calls(message, lambda made: made | {"function": {"name": "add", "arguments": '{"a": 99}'}})


HARMLESS = [dict, without_thought, respaced, thought_in_text, other_ids]
EDITS = [other_arguments, lambda m: m | {"content": "Hm."}, lambda m: m | {"reasoning_content": "Hm."}]


def looping(echo, turns=3):
    async def agent(endpoint):
        messages = [ASK]
        for _ in range(turns):
            message = echo(await chat(endpoint, messages))
            messages += [message, *reversed(results(message))]

    return agent


@pytest.mark.parametrize("echo", HARMLESS)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
async def test_a_respelled_turn_goes_on_from_its_ids(template, echo):
    episode, _ = await play(looping(echo), counting(template), template)
    assert causes(episode) == [] and episode.metrics["repeated_share"] == 0
    # The results came in reverse, and the template shows no ids.
    assert "sum 2\n</tool_response>\n<tool_response>\nsum 3" in episode.text
    assert episode.tools == (ADD,) and episode.turn_rewards == (0, 0, 0)


@pytest.mark.parametrize("edit", EDITS)
async def test_an_edited_turn_begins_a_sequence_that_holds_the_edit(edit):
    episode, policy = await play(looping(edit), counting("qwen3"))
    assert causes(episode) == ["edit", "edit"] and episode.metrics["forks_edit"] == 2
    prompt = policy.tokenizer.decode(episode.later_sequences[0].prompt)
    assert '{"a": 99}' in prompt or "Hm." in prompt
    assert episode.later_sequences[0].observation.role == "tool"


async def test_a_dropped_thought_can_count_as_an_edit():
    strict = {"keep_thoughts": False}
    episode, policy = await play(looping(without_thought), counting("qwen3"), attributes=strict)
    assert causes(episode) == ["thought", "thought"]
    assert "Step 0" not in policy.tokenizer.decode(episode.later_sequences[0].prompt)
    assert causes((await play(looping(dict), counting("qwen3"), attributes=strict))[0]) == []


async def test_each_kind_of_fork_is_named_and_counted():
    async def agent(endpoint):
        first = await chat(endpoint, [ASK])
        so_far = [ASK, first, *results(first)]
        second = await chat(endpoint, so_far)
        await chat(endpoint, [*so_far, MORE])
        await chat(endpoint, so_far)
        await chat(endpoint, [{"role": "user", "content": "Summarise this."}])
        await chat(endpoint, [*so_far, second, MORE], tools=[])
        await chat(endpoint, [ASK, first, results(first)[0] | {"content": "(trimmed)"}, second, MORE])
        await chat(endpoint, [*so_far, second, *results(second)])

    episode, policy = await play(agent, counting("qwen3", 99))
    assert causes(episode) == ["branch", "repeat", "new", "tools", "edit"]
    assert {episode.metrics[f"forks_{cause}"] for cause in causes(episode)} == {1}
    assert sum(segment.origin == "policy" for segment in episode.segments) == 3
    # A branch reads the first turn as it was sampled.
    stored = episode.prompt + episode.segments[0].ids
    assert episode.later_sequences[0].prompt[: len(stored)] == stored
    assert len({request.seed for request in policy.requests}) == 8

    whole = [tuple(one.prompt_ids + one.response_ids) for one in episode.sequences]
    distinct = {hash(ids[: at + 1]) for ids in whole for at in range(len(ids))}
    assert episode.metrics["repeated_share"] == pytest.approx(1 - len(distinct) / sum(map(len, whole)))


@pytest.mark.parametrize(
    ("thoughts", "words", "echo", "expected"),
    [
        ("ab", "Yes.", without_thought, ["repeat", "ambiguous"]),
        ("ab", "Yes.", dict, ["repeat"]),
        ("ab", call(a=1), without_thought, ["repeat"]),
        ("ab", call(a=1), lambda message: other_ids(without_thought(message)), ["repeat", "ambiguous"]),
        ("aa", "Yes.", without_thought, ["repeat"]),
    ],
)
async def test_of_two_turns_that_say_the_same_none_is_guessed(thoughts, words, echo, expected):
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        await chat(endpoint, [ASK, echo(await chat(endpoint, [ASK])), MORE])

    episode, policy = await play(agent, [turn(thought, words) for thought in thoughts])
    assert causes(episode) == expected
    assert "<think>\na\n" not in policy.tokenizer.decode(policy.requests[-1].ids) or thoughts == "aa"


async def test_requests_that_overlap_have_their_own_keys_and_sequences():
    async def agent(endpoint):
        first = await chat(endpoint, [ASK])
        policy.before_reply = lambda *_: all_waiting()
        await asyncio.gather(*(chat(endpoint, [ASK, first, *results(first)]) for _ in range(3)))

    async def all_waiting():
        await barrier.wait()

    barrier, policy = asyncio.Barrier(3), Puppet(counting("qwen3"))
    episode, _ = await play(agent, policy)
    assert causes(episode) == ["repeat", "repeat"]
    assert sorted(policy.released) == sorted(request.key for request in policy.requests[1:])
    assert len(set(policy.released)) == 3


@pytest.mark.parametrize("marked", [{"X-Stainless-Retry-Count": "1"}, {"Idempotency-Key": "k"}])
async def test_a_retry_samples_nothing(marked):
    async def agent(endpoint):
        first = await chat(endpoint, [ASK], marked)
        assert await chat(endpoint, [ASK], marked) == first
        assert await chat(endpoint, [ASK, first, *results(first)], marked) != first

    episode, policy = await play(agent, counting("qwen3"))
    assert len(policy.requests) == 2 and causes(episode) == []


async def test_a_request_whose_client_hung_up_is_joined_by_the_same_one():
    async def agent(endpoint):
        first_try = asyncio.create_task(chat(endpoint, [ASK]))
        await began.wait()
        first_try.cancel()
        await asyncio.wait([first_try])
        await chat(endpoint, [MORE])  # by when the server has seen the connection close
        release.set()
        assert (await chat(endpoint, [ASK]))["reasoning_content"] == "Step 0."

    async def hold_first(request, generation):
        if request.turn == 0:
            began.set()
            await release.wait()

    began, release, policy = asyncio.Event(), asyncio.Event(), Puppet(counting("qwen3"))
    policy.before_reply = hold_first
    episode, _ = await play(agent, policy)
    assert len(policy.requests) == 2 and causes(episode) == ["new"]


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from(["qwen3", "qwen3_5_think"]))
def test_any_traffic_trains_each_token_once_after_its_own_context(seed, template):
    draws, expected = random.Random(seed), {"turns": 0, "forks": 0}

    async def step(endpoint, messages):
        expected["turns"] += 1
        message = await chat(endpoint, messages)
        return [*messages, draws.choice(HARMLESS)(message), *results(message)]

    async def walk(endpoint, messages, depth):
        for _ in range(depth):
            move = draws.choice(["append", "append", "retry", "edit", "branches"])
            if move == "retry":
                messages = [*messages, {"role": "user", "content": f"Again {draws.random()}"}]
                following = await step(endpoint, messages)
                await chat(endpoint, messages, {"X-Stainless-Retry-Count": "1"})
                messages = following
            elif move == "edit":
                expected["forks"] += 1
                at = draws.choice([at for at, m in enumerate(messages) if m["role"] == "assistant"])
                edited = messages[at] | {"content": f"Edit {draws.random()}"}
                messages = await step(endpoint, [*messages[:at], edited, *messages[at + 1 :]])
            elif move == "branches":
                expected["forks"] += 1
                both = await asyncio.gather(step(endpoint, messages), step(endpoint, messages))
                await asyncio.gather(*(walk(endpoint, branch, depth // 2) for branch in both))
                return
            else:
                messages = await step(endpoint, messages)

    async def agent(endpoint):
        await walk(endpoint, await step(endpoint, [ASK]), 4)

    async def sometimes_paused(request, generation):
        if draws.random() < 0.2 and len(generation.ids) > 90:
            return Generation(generation.ids[:9], generation.logprobs[:9], "abort")
        return None

    policy = Puppet(counting(template, 99))
    policy.before_reply = sometimes_paused
    episode, _ = asyncio.run(play(agent, policy, template))
    assert len(episode.later_sequences) == expected["forks"]
    assert sum(s.origin == "policy" and s.finish == "eos" for s in episode.all_segments) == expected["turns"]
