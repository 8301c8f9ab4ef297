"""`ChatModel.reply`, as a judge or a simulated user calls it."""

import pytest
from aiohttp import web

from rollgym import ChatModel, Message
from rollgym.errors import Refused, TooLong, Unavailable
from tests.support.chat import FakeChat, error
from tests.support.serving import serve


async def reply(say, messages="Hello", max_tokens=None, **server):
    with serve(FakeChat(lambda body: say, **server)) as api:
        async with ChatModel(api.base, patience=0) as chat:
            return await chat.reply(messages, max_tokens=max_tokens)


def talk(system, user):
    return [Message("system", "s" * system), Message("user", "u" * user)]


@pytest.mark.parametrize("max_tokens", [None, 60])
@pytest.mark.parametrize(
    ("messages", "raised"),
    [
        ("u" * 200, TooLong),
        (talk(20, 200), TooLong),
        (talk(20, 170), TooLong),  # it fits, and leaves no room for the reply
        (talk(200, 5), Refused),
        (talk(200, 200), Refused),
        (talk(190, 0)[:1], Refused),
    ],
)
async def test_a_conversation_that_is_too_long_is_the_policys_unless_the_system_prompt_is(
    messages, raised, max_tokens
):
    with pytest.raises(raised, match="too long for m"):
        await reply("r" * 50, messages, max_tokens, window=200)


@pytest.mark.parametrize("max_tokens", [None, 10])
async def test_a_reply_that_rambles_is_not_the_policys_fault(max_tokens):
    with pytest.raises(Unavailable, match="cut off"):
        await reply("r" * 500, talk(20, 20), max_tokens, window=200)


async def test_a_filter_or_a_limit_on_the_size_of_requests_is_refused():
    filtered = web.json_response({"choices": [{"finish_reason": "content_filter"}]})
    for said in (filtered, error(400, "Filtered.", code="content_filter"), web.Response(status=413)):
        with pytest.raises(Refused):
            await reply(said)


@pytest.mark.parametrize("owner", ["openai", "vllm"])
@pytest.mark.parametrize(
    "text",
    [
        "It opens a <think> tag and never ends it.\nNo.",
        "No.\nIt has a stray </think> tag.",
        "It wrote <think>x</think> first.",
        "<think> is all that it wrote.\nNo.",
        "No. It wrote:\n```\nx\n</think>\n\ny\n```",
        "No. It wrote:\n<think>\nx\n</think>\n\ny",
    ],
)
async def test_a_reply_that_mentions_a_thoughts_tags_comes_back_whole(text, owner):
    assert await reply(text, owner=owner) == text


async def test_a_thought_that_opens_the_reply_is_left_out():
    assert await reply("\n<think>Hm.</think>It has a </think> tag.") == "It has a </think> tag."
    assert await reply("The template opened this.\n</think>\n\nYes.", owner="vllm") == "Yes."
    assert await reply({"reasoning_content": "Hm.", "content": "<think>x</think>"}) == "<think>x</think>"
