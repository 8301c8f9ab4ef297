"""Agents on the real clients, written as their manuals write them."""

import asyncio
from functools import partial

import pytest

from rollgym import Limits
from rollgym.rollout.gateway import server
from tests.support.agents import ADD, ASK, SCHEMA, Puppet, add, call, causes, counting, play, turn

# Each client takes seconds to import.
pytestmark = pytest.mark.real
TEMPLATES = ["qwen3", "qwen3_5_think"]


@pytest.fixture(autouse=True)
def private(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def openai_client(endpoint):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key, _strict_response_validation=True)


async def chat_completions(endpoint, stream):
    messages = [{"role": "developer", "content": "Be exact."}, ASK]
    async with openai_client(endpoint) as client:
        while True:
            asked = {"model": "any", "messages": messages, "tools": [ADD]}
            if stream:
                async with client.chat.completions.stream(**asked) as events:
                    completion = await events.get_final_completion()
            else:
                completion = await client.chat.completions.create(**asked)
            messages.append(message := completion.choices[0].message)
            if not message.tool_calls:
                return message.content
            for made in message.tool_calls:
                result = str(add(made.function.arguments))
                messages.append({"role": "tool", "tool_call_id": made.id, "content": result})


async def responses(endpoint, stream, stored=False):
    items, previous = [ASK], {}
    async with openai_client(endpoint) as client:
        while True:
            tools = [{"type": "function", **ADD["function"]}]
            asked = {"model": "any", "instructions": "Be exact.", "input": items, "tools": tools, **previous}
            if stream:
                async with client.responses.stream(**asked) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(**asked)
            outputs = [
                {"type": "function_call_output", "call_id": item.call_id, "output": str(add(item.arguments))}
                for item in response.output
                if item.type == "function_call"
            ]
            if not outputs:
                return response.output_text
            if stored:
                items, previous = outputs, {"previous_response_id": response.id}
            else:
                items = [*items, *response.output, *outputs]


async def anthropic_messages(endpoint, stream):
    from anthropic import AsyncAnthropic

    messages = [ASK]
    tools = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
    client = AsyncAnthropic(base_url=endpoint.url, api_key=endpoint.key, _strict_response_validation=True)
    async with client:
        while True:
            asked = {"model": "any", "system": "Be exact.", "messages": messages, "max_tokens": 1000}
            if stream:
                async with client.messages.stream(**asked, tools=tools) as events:
                    message = await events.get_final_message()
            else:
                message = await client.messages.create(**asked, tools=tools)
            assert message.content[0].type == "thinking"
            if message.stop_reason != "tool_use":
                return message.content[-1].text
            outputs = [
                {"type": "tool_result", "tool_use_id": block.id, "content": str(sum(block.input.values()))}
                for block in message.content
                if block.type == "tool_use"
            ]
            messages += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": outputs},
            ]


def add_numbers(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


async def openai_agents(endpoint, stream):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent(
        "counter", instructions="Be exact.", tools=[function_tool(add_numbers, name_override="add")]
    )
    async with openai_client(endpoint) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        if not stream:
            return (await Runner.run(agent, ASK["content"], run_config=config)).final_output
        result = Runner.run_streamed(agent, ASK["content"], run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def pydantic_ai(endpoint, stream, route="OpenAIResponsesModel"):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    async def watch(context, events):
        async for _ in events:
            pass

    async with openai_client(endpoint) as client:
        model = getattr(openai, route)("any", provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, instructions="Be exact.", tools=[Tool(add_numbers, name="add")])
        return (await agent.run(ASK["content"], event_stream_handler=watch if stream else None)).output


CLIENTS = [chat_completions, responses, anthropic_messages]
AGENTS = {agent.__name__: agent for agent in (*CLIENTS, openai_agents, pydantic_ai)} | {
    "stored_responses": partial(responses, stored=True),
    "pydantic_ai_on_chat": partial(pydantic_ai, route="OpenAIChatModel"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", AGENTS)
async def test_eight_turns_are_one_sequence_with_every_token_trained_once(name, template, stream):
    async def agent(endpoint):
        return float(await AGENTS[name](endpoint, stream) == "done")

    episode, policy = await play(agent, counting(template), template)
    assert (episode.status, episode.reward, episode.later_sequences) == ("completed", 1, ())
    assert len(policy.log) == 8 and sum(episode.loss_mask) == sum(len(ids) for _, ids in policy.log)
    answers = [m.content for s in episode.segments if s.origin == "env" for m in s.messages]
    assert answers == ["1", "2", "3", "3", "4", "5", "6", "6", "7"]


@pytest.mark.parametrize("template", TEMPLATES)
async def test_smolagents_rewrites_each_turn_and_so_forks_at_each(template):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    xml = template != "qwen3"
    script = [turn(f"Step {n}.", call("add_numbers", a=n, b=1, xml=xml)) for n in range(7)]
    script.append(turn("Observation: that is all.", call("final_answer", answer="done", xml=xml)))

    async def agent(endpoint):
        model = OpenAIModel("any", api_base=endpoint.url, api_key=endpoint.key)
        runner = ToolCallingAgent([tool(add_numbers)], model, verbosity_level=-1)
        with model.client:
            return float(await asyncio.to_thread(runner.run, ASK["content"]) == "done")

    episode, _ = await play(agent, script, template)
    assert episode.reward == 1 and causes(episode) == ["edit"] * 7
    assert episode.metrics["forks_edit"] == 7 and 0.5 < episode.metrics["repeated_share"] < 0.9


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_limit_is_the_clients_own_error_even_in_a_stream_that_has_begun(client, late, monkeypatch):
    import anthropic
    import openai

    async def slowly(request, generation):
        await asyncio.sleep(0.03 * late)

    async def agent(endpoint):
        library = anthropic if client is anthropic_messages else openai
        with pytest.raises(library.APIError if late else library.BadRequestError) as raised:
            await client(endpoint, True)
        assert ("prompt is too long" if library is anthropic else "maximum context") in str(raised.value)
        assert library is anthropic or raised.value.code == "context_length_exceeded"

    if late:
        monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    policy = Puppet(counting("qwen3"))
    policy.before_reply = slowly
    episode, _ = await play(agent, policy, limits=Limits(turn_tokens=100))
    assert (episode.status, episode.reason, episode.reward, len(policy.log)) == ("truncated", "tokens", 1, 2)


async def test_a_client_that_times_out_gets_its_first_try_on_the_second():
    async def agent(endpoint):
        async def release(request):
            if request.headers["x-stainless-retry-count"] == "1":
                retried.set()

        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        http = DefaultAsyncHttpxClient(event_hooks={"request": [release]})
        client = AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key, timeout=0.3, http_client=http)
        async with client:
            reply = await client.chat.completions.create(model="any", messages=[ASK])
        return float(reply.choices[0].message.content == "Hello.")

    async def until_retried(request, generation):
        await retried.wait()

    retried, policy = asyncio.Event(), Puppet(["Hello."])
    policy.before_reply = until_retried
    episode, _ = await play(agent, policy)
    assert episode.reward == 1 and len(policy.requests) == 1
