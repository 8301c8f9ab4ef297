"""The CPU time of a request to an agent's endpoint, as ratios within one run. docs/agents.md has the method.

python -m benchmarks.gateway [--verifiers PYTHON] [--agents 512]

PYTHON is the interpreter of a virtual environment that has `verifiers` and `renderers`.
"""

import argparse
import asyncio
import itertools
import json
import os
import sys
import tempfile
from contextlib import asynccontextmanager
from subprocess import PIPE

import aiohttp
import msgspec
from aiohttp import web

from benchmarks.figures import report
from benchmarks.stand_in import generate_reply, read_prose
from rollgym.net import raise_file_limit
from tests.support.vocabularies import family

TURN_TOKENS, RESULT_TOKENS, LONG_TOKENS = 63, 500, 22_000
#: How many turns are measured at each length, and how many agents play in the comparisons.
TURNS, FEW_AGENTS = 3, 8
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Finds.", "parameters": SCHEMA}}]


class Traffic:
    """Both sides of a gateway: a model server that thinks and calls, and agents that send back results."""

    def __init__(self, tokenizer, folder):
        self.tokenizer, self.folder = tokenizer, folder
        prose = itertools.cycle(tokenizer.encode(read_prose()[:1_200_000]))

        def excerpt(count):
            return tokenizer.decode(list(itertools.islice(prose, count)))

        def turn():
            call = json.dumps({"name": "search", "arguments": {"query": excerpt(4)}})
            text = "<think>\n{}\n</think>\n\n<tool_call>\n" + call.replace("{", "{{").replace("}", "}}")
            text += "\n</tool_call><|im_end|>"
            return tokenizer.encode(text.format(excerpt(TURN_TOKENS - len(tokenizer.encode(text))).strip()))

        self.turns = itertools.cycle([turn() for _ in range(64)])
        self.results = itertools.cycle([excerpt(RESULT_TOKENS) for _ in range(512)])

    async def generate(self, request):
        """In SGLang's form."""
        length = (await request.read()).count(b",")
        await asyncio.sleep(0.05)
        reply = generate_reply(next(self.turns), "", self.tokenizer.eos_token_id, length)
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    async def generate_as_vllm(self, request):
        await request.read()
        await asyncio.sleep(0.05)
        ids = next(self.turns)
        logprobs = {"content": [{"token": f"token_id:{token}", "logprob": -0.5} for token in ids]}
        return web.json_response(
            {"choices": [{"token_ids": ids, "logprobs": logprobs, "finish_reason": "stop"}]}
        )

    async def describe(self, request):
        return web.json_response(
            {"model_path": self.folder, "version": "0.5.23", "max_req_input_len": 262_138}
        )

    async def serve(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/generate", self.generate)
        app.router.add_post("/inference/v1/generate", self.generate_as_vllm)
        for route in ("/get_model_info", "/get_server_info", "/v1/models"):
            app.router.add_get(route, self.describe)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner

    def conversation(self, tokens):
        """A question, and made-up rounds until there are about so many tokens."""
        messages = [{"role": "user", "content": next(self.results)[:200]}]
        for number in range(tokens // (TURN_TOKENS + RESULT_TOKENS + 12)):
            function = {"name": "search", "arguments": '{"query": "the manual"}'}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            thought = next(self.results)[:100]
            self.answer(messages, {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
        return messages

    def answer(self, messages, turn):
        [call] = turn["tool_calls"]
        messages += [turn, {"role": "tool", "tool_call_id": call["id"], "content": next(self.results)}]

    async def play(self, http, url, key, messages, turns):
        """Returns the length of the last prompt."""
        for _ in range(turns):
            body = msgspec.json.encode({"model": "any", "messages": messages, "tools": TOOLS})
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            async with http.post(f"{url}/chat/completions", data=body, headers=headers) as response:
                assert response.status == 200, await response.text()
                reply = msgspec.json.decode(await response.read())
            self.answer(messages, reply["choices"][0]["message"])
        return reply["usage"]["prompt_tokens"]


async def measure(traffic, model_url, name, agents, python=sys.executable, checkout=None):
    """Milliseconds of the gateway's CPU time for a request: early, late, and one that begins a sequence."""
    few = agents == FEW_AGENTS
    command = [python, "-m", "benchmarks.gateways", name, model_url, traffic.folder, str(agents)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "no_proxy": "127.0.0.1"}
    gateway = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, env=offline, cwd=checkout
    )
    try:
        url, keys = json.loads(await gateway.stdout.readline())

        async def cpu_seconds():
            gateway.stdin.write(b"\n")
            return float(await gateway.stdout.readline())

        async def cost(conversations, turns):
            before = await cpu_seconds()
            playing = (
                traffic.play(http, url, *pair, turns) for pair in zip(keys, conversations, strict=True)
            )
            lengths = await asyncio.gather(*playing)
            return 1000 * (await cpu_seconds() - before) / (agents * turns), lengths[0]

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            short = [traffic.conversation(0) for _ in keys]
            await cost(short, 2 if few else 1)
            early = f"{(await cost(short, TURNS))[0]:.2f} ms early, " if few else ""
            long = [traffic.conversation(LONG_TOKENS - TURNS * RESULT_TOKENS // 2) for _ in keys]
            fresh, _ = await cost(long, 1)
            late, length = await cost(long, TURNS)
    finally:
        gateway.kill()
        await gateway.wait()
    print(
        f"  {name}, {agents} agents: {early}{late:.2f} ms up to {length:,} tokens, "
        f"{fresh:.1f} ms to begin a sequence of that length",
        flush=True,
    )
    return late


@asynccontextmanager
async def serving_traffic():
    """Yields the traffic, and the address of its model server."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = family("qwen3")
        tokenizer.save_pretrained(folder)
        traffic = Traffic(tokenizer, folder)
        server = await traffic.serve()
        yield traffic, f"http://127.0.0.1:{server.addresses[0][1]}"
        await server.cleanup()


async def main(options):
    raise_file_limit()
    async with serving_traffic() as (traffic, url):
        ours = {
            count: await measure(traffic, url, "rollgym", count) for count in (FEW_AGENTS, options.agents)
        }
        others = {"plain": await measure(traffic, url, "plain", FEW_AGENTS)}
        if options.verifiers:
            others["verifiers"] = await measure(traffic, url, "verifiers", FEW_AGENTS, options.verifiers)
    for (name, theirs), (count, cost) in itertools.product(others.items(), ours.items()):
        what = f"CPU at {LONG_TOKENS:,} tokens, rollgym with {count} agents over {name} with {FEW_AGENTS}"
        report(what, cost / theirs, at_most=0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--verifiers", metavar="PYTHON")
    parser.add_argument("--agents", type=int, default=512)
    asyncio.run(main(parser.parse_args()))
