"""An agent on OpenAI's own client, against the real server."""

import json

import pytest

from rollgym import Engine, Limits, Sampling
from tests.support import SMOL, read_run, write_rows
from tests.support.agents import ASK, QUESTION, Refused, chat, env_of
from tests.support.vocabularies import trl_templates

pytestmark = pytest.mark.real

AGENT = """
import asyncio
from openai import AsyncOpenAI
from rollgym import AgentEnv

TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Tells the time."}}]

class Curious(AgentEnv):
    async def solve(self, task, endpoint):
        async with AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key) as client:
            async def ask(messages, **fields):
                completion = await client.chat.completions.create(
                    model="any", messages=messages, tools=TOOLS, max_tokens=10, **fields
                )
                message = completion.choices[0].message
                results = [
                    {"role": "tool", "tool_call_id": call.id, "content": "noon"}
                    for call in message.tool_calls or ()
                ]
                return [*messages, message, *results, {"role": "user", "content": "And then?"}]

            messages = await ask([{"role": "user", "content": task.prompt}], stop=" the")
            messages = await ask(messages, tool_choice={"type": "function", "function": {"name": "clock"}})
            one, _ = await asyncio.gather(ask(messages), ask(messages))
            await ask([*one[:1], {"role": "assistant", "content": "Soon."}, one[-1]])
        return 1.0
"""


def test_an_agent_that_appends_branches_and_edits_passes_the_audit(cli, sglang, smol, tmp_path):
    # SmolLM2's own template has no tools. Qwen2.5's has the same markers for turns.
    smol.source.save_pretrained(tokenizer := tmp_path / "tokenizer")
    (tokenizer / "chat_template.jinja").write_text((trl_templates() / "qwen2_5.jinja").read_text())
    (tmp_path / "curious.py").write_text(AGENT)
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "What time is it?", "answer": "noon"}])
    given = ["--tasks", tasks, "--policy", sglang.url, "--tokenizer", tokenizer, "--temperature", 0.7]
    status, _, complaint = cli("run", tmp_path / "curious.py:Curious", *given, "--out", tmp_path / "run")
    assert status == 0, complaint

    [episode] = read_run(tmp_path / "run")
    assert [sequence["cause"] for sequence in episode["later_sequences"]] == ["repeat", "edit"]
    sampled = sum(sum(sequence["loss_mask"]) for sequence in (episode, *episode["later_sequences"]))
    status, out, _ = cli("audit", tmp_path / "run", "--model", SMOL)
    assert status == 0 and f"{sampled} recomputed" in out and "unchecked" not in out, out


async def test_structured_output_is_sampled_under_the_servers_grammar(sglang):
    schema = {
        "type": "object",
        "properties": {"hour": {"enum": ["noon", "dusk"]}},
        "required": ["hour"],
        "additionalProperties": False,
    }

    async def agent(endpoint):
        async def ask(schema):
            asked = {"type": "json_schema", "json_schema": {"name": "Time", "schema": schema}}
            return (await chat(endpoint, [ASK], tools=[], response_format=asked))["content"]

        with pytest.raises(Refused, match="no grammar for this schema"):
            await ask({"type": "no such type"})
        assert json.loads(await ask(schema))["hour"] in ("noon", "dusk")

    async with Engine(
        sglang.url, env_of(agent), sampling=Sampling(temperature=0), limits=Limits(turn_tokens=60)
    ) as engine:
        episode = await engine.run(QUESTION)
    assert episode.reward == 1 and [one.logprob_kind for one in episode.segments] == ["constrained"]
