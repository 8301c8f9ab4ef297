"""An agent on OpenAI's own client, against the real server."""

import pytest

from tests.support import SMOL, read_run, write_rows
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
