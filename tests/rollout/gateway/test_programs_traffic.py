"""What real coding agents send, reworded. tests/real/test_coding_agents.py runs the programs themselves."""

import json

import pytest

from rollgym import Engine, Limits, ScriptPolicy
from tests.support.agents import (
    ASK,
    QUESTION,
    SCHEMA,
    Refused,
    call,
    causes,
    chat,
    counting,
    env_of,
    play,
    post,
    results,
    turn,
)
from tests.support.vocabularies import for_template, trl_templates

both_templates = pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
MORE = {"role": "user", "content": "Go on."}
LATE = {"role": "system", "content": "Mind the gap."}
NOTE = "[image left out: it is not text]"


def function(name, **more):
    return {"type": "function", "name": name, "description": f"Does {name}.", "parameters": SCHEMA, **more}


def script_of(template, *calls):
    xml = template != "qwen3"
    return [
        *(turn("Hm.", "Next.\n", call(name, xml=xml, **given)) for name, given in calls),
        turn("So.", "Done."),
    ]


async def streamed(endpoint, body):
    """A Responses reply's items, read from its stream as Codex does."""
    events = [
        json.loads(line[6:])
        for line in (await post(endpoint, body, "responses")).splitlines()
        if line[:5] == "data:"
    ]
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


@both_templates
async def test_codex(template):
    tools = [
        function("run"),
        {
            "type": "namespace",
            "name": "notes",
            "description": "Notes.",
            "tools": [function("run"), function("keep")],
        },
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
        },
        {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA},
        {"type": "web_search", "external_web_access": True},
    ]
    found = [{"type": "namespace", "name": "late", "tools": [function("sum", defer_loading=True)]}]
    picture = [{"type": "input_image", "image_url": "data:,"}]
    made = []

    async def agent(endpoint):
        items = [
            {"type": "message", "role": role, "content": "Work."}
            for role in ("developer", "developer", "user")
        ]
        while True:
            fields = {
                "client_metadata": {"turn": len(items)},
                "store": False,
                "reasoning": {"summary": "auto"},
            }
            items += await streamed(endpoint, {"input": items, "tools": tools, "stream": True, **fields})
            if (last := items[-1])["type"] == "message":
                return
            made.append(
                (
                    last["type"],
                    last.get("namespace"),
                    last.get("name"),
                    last.get("input") or last["arguments"],
                )
            )
            if last["type"] == "tool_search_call":
                items.append({"type": "tool_search_output", "call_id": last["call_id"], "tools": found})
            else:
                items.append(
                    {"type": f"{last['type']}_output", "call_id": last["call_id"], "output": picture}
                )

    calls = [
        ("run", {}),
        ("notes.run", {}),
        ("keep", {}),
        ("patch", {"input": "a\n+1"}),
        ("patch", {"b": "x"}),
    ]
    episode, policy = await play(
        agent, script_of(template, *calls, ("tool_search", {"a": 1}), ("sum", {"a": 2})), template
    )
    assert made == [
        ("function_call", None, "run", "{}"),
        ("function_call", "notes", "run", "{}"),
        ("function_call", "notes", "keep", "{}"),
        ("custom_tool_call", None, "patch", "a\n+1"),
        ("custom_tool_call", None, "patch", '{"b":"x"}'),
        ("tool_search_call", None, None, {"a": 1}),
        ("function_call", "late", "sum", '{"a":2}'),
    ]
    prompt = policy.tokenizer.decode(episode.prompt_ids)
    assert causes(episode) == [] and NOTE in episode.text and "Does sum." in episode.text
    assert (
        "start: A" in prompt
        and "notes.run" in prompt
        and "web_search" not in prompt
        and "Does sum" not in prompt
    )
    assert episode.notes == {
        "ignored": "client_metadata, store, the hosted tool web_search",
        "overridden": "reasoning",
    }


@both_templates
async def test_opencode_asks_for_a_title_and_moves_a_picture_to_the_users_message(template):
    async def agent(endpoint):
        title = endpoint.role("title", trained=False)
        await chat(endpoint, [{"role": "user", "content": "Name this."}], model=title.model, tools=[])
        messages = [ASK]
        while (message := await chat(endpoint, messages, max_tokens=32000)).get("tool_calls"):
            attached = [
                {"type": "text", "text": "Attached:"},
                {"type": "image_url", "image_url": {"url": "data:,"}},
            ]
            messages += [message, *results(message), *[{"role": "user", "content": attached}] * 2]

    episode, _ = await play(agent, counting(template, 5), template, limits=Limits(turns=5))
    assert [(one.role, any(one.loss_mask)) for one in episode.sequences] == [
        ("policy", True),
        ("title", False),
    ]
    assert (
        episode.status == "completed"
        and episode.messages[0].content == ASK["content"]
        and NOTE in episode.text
    )


@both_templates
async def test_qwen_code_begins_with_a_reply_that_it_wrote_itself(template):
    async def agent(endpoint):
        def parts(message):
            return message | {"content": [{"type": "text", "text": message["content"]}]}

        messages = [LATE, parts(MORE), {"role": "assistant", "content": "Understood."}, parts(ASK)]
        while (message := await chat(endpoint, messages, max_tokens=8000)).get("tool_calls"):
            messages += [message, *map(parts, results(message))]

    episode, _ = await play(agent, counting(template, 5), template)
    assert causes(episode) == [] and len(episode.actions) == 5


@both_templates
async def test_claude_code(template):
    later = {"name": "sum", "description": "Sums up.", "input_schema": SCHEMA, "defer_loading": True}
    shown = [[{"type": "image", "source": {}}], [{"type": "tool_reference", "tool_name": "sum"}], "3"]
    counted, inputs = [], []

    async def agent(endpoint):
        messages, tools = [ASK, LATE], [{"name": "add", "input_schema": SCHEMA}]
        for number in range(4):
            system = [f"x-anthropic-billing-header: cch={number};", "You are an agent."]
            body = {
                "system": [{"type": "text", "text": text} for text in system],
                "messages": messages,
                "tools": tools + [later] * (number > 1),
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            }
            counted.append((await post(endpoint, body, "messages/count_tokens"))["input_tokens"])
            content = (await post(endpoint, body, "messages?beta=true"))["content"]
            if number < 3:
                inputs.append(content[-1]["input"])
                result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": shown[number]}
                messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]

    episode, policy = await play(
        agent, script_of(template, ("add", {}), ("add", {}), ("sum", {"a": 3})), template
    )
    prompt = policy.tokenizer.decode(episode.prompt_ids)
    assert causes(episode) == [] and LATE["content"] in prompt and "billing" not in prompt
    assert NOTE in episode.text and "Sums up." in episode.text and inputs[-1] == {"a": 3}
    assert counted[0] == len(episode.prompt) and counted == sorted(set(counted))


@pytest.mark.parametrize("referred", [("reasoning", "message"), ("reasoning", "message", "function_call")])
async def test_vercels_sdk_refers_to_earlier_output(referred):
    async def agent(endpoint):
        items = [ASK]
        for _ in range(4):
            output = (await post(endpoint, {"input": items, "tools": [function("add")]}, "responses"))[
                "output"
            ]
            items += (
                {"type": "item_reference", "id": one["id"]} if one["type"] in referred else one
                for one in output
            )
            calls = (one for one in output if "call_id" in one)
            items += (
                {"type": "function_call_output", "call_id": one["call_id"], "output": "1"} for one in calls
            )

    episode, _ = await play(agent, counting("qwen3", 4))
    assert causes(episode) == [] and len(episode.actions) == 4


async def test_a_field_that_nobody_has_met_is_taken_and_noted():
    async def agent(endpoint):
        await chat(
            endpoint,
            [ASK],
            x_trace={"id": 1},
            auth_token="t",
            schema_version=2,
            search_id="s",
            add_generation_prompt=True,
        )

    episode, _ = await play(agent, ["Yes."])
    assert (episode.reward, episode.notes) == (
        1,
        {"ignored": "auth_token, schema_version, search_id, x_trace"},
    )


async def test_a_request_for_hosted_search_alone_is_refused_and_spares_the_model_nothing():
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        with pytest.raises(Refused, match="hosted tool"):
            await post(
                endpoint, {"messages": [MORE], "tools": [{"type": "web_search_1", "name": "s"}]}, "messages"
            )
        return 0

    episode, _ = await play(agent, ["Yes."])
    assert episode.reward == 0 and "web_search_1" in episode.notes["refused"]


async def test_a_broken_call_beside_a_good_one_is_counted():
    async def agent(endpoint):
        message = await chat(endpoint, [ASK])
        assert len(message["tool_calls"]) == 1
        await chat(endpoint, [ASK, message, *results(message)])

    episode, _ = await play(
        agent, [turn("Hm.", "<tool_call>{oops</tool_call>", call(a=1), call("a b")), "Yes."]
    )
    assert [made.error is None for made in episode.actions[0].calls] == [False, True, False]
    assert (episode.metrics["broken_calls"], causes(episode)) == (2, [])


async def played_under(source, agent):
    async with Engine(ScriptPolicy(["Yes.", "No."]), env_of(agent), tokenizer=source) as engine:
        episode = await engine.run(QUESTION)
        return episode, engine.tokenizer.decode(episode.prompt_ids + episode.response_ids)


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_5_think", "qwen3_vl", "gptoss", "gemma3", "deepseekv3", "llama3_1"]
)
async def test_a_late_system_message_reaches_the_model(template):
    async def agent(endpoint):
        first = [ASK, LATE, {"role": "developer", "content": "Be quick."}]
        message = await chat(endpoint, first, tools=[])
        await chat(endpoint, [*first, message, LATE | {"content": "Stand clear."}, MORE], tools=[])

    episode, read = await played_under(
        for_template((trl_templates() / f"{template}.jinja").read_text()), agent
    )
    places = [
        read.index(text) for text in (ASK["content"], "Mind the gap.", "Be quick.", "Stand clear.", "Go on.")
    ]
    assert places == sorted(places) and causes(episode) == []


async def test_a_message_that_the_template_would_drop_is_refused():
    async def agent(endpoint):
        with pytest.raises(Refused):
            await chat(endpoint, [ASK, {"role": "tool", "content": ASK["content"]}], tools=[])

    skipping = "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    source = for_template(skipping + "{% if add_generation_prompt %}<|assistant|>{% endif %}", ["<|user|>"])
    episode, _ = await played_under(source, agent)
    assert episode.status == "failed" and "leaves out message 2, whose role is 'tool'" in episode.reason


async def test_half_an_emoji_in_a_result_is_no_refusal():
    async def agent(endpoint):
        await chat(endpoint, [ASK, {"role": "tool", "content": "\U0001f600 \ud83d \\ud83d"}])

    episode, _ = await play(agent, ["Yes."])
    assert episode.messages[-1].content == "\U0001f600 \ufffd \\ud83d"
