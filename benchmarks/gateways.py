"""The gateways that `benchmarks.gateway` compares. Each runs in a process of its own.

It prints its URL and a key for each agent, and then its CPU time for each line that it reads.
"""

import asyncio
import gc
import json
import re
import sys
import time


async def report_cpu(url, keys):
    # Every gateway gets the collector's settings of `rollgym run`.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)
    print(json.dumps([url, keys]), flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(time.process_time(), flush=True)


async def rollgym(model_url, folder, agents):
    from rollgym import AgentEnv, Engine, Task

    endpoints = asyncio.Queue()

    class Outside(AgentEnv):
        async def solve(self, task, endpoint):
            endpoints.put_nowait(endpoint)
            await asyncio.Future()

    async with Engine(model_url, Outside, tokenizer=folder, concurrency=agents) as engine:
        playing = asyncio.create_task(engine.group(Task(id="1", prompt=""), agents))
        given = [await endpoints.get() for _ in range(agents)]
        await report_cpu(given[0].url, [endpoint.key for endpoint in given])
        playing.cancel()


async def plain(model_url, folder, agents):
    """The usual way: render the whole conversation and tokenise it, for every request. It records nothing."""
    import aiohttp
    from aiohttp import web
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    async def complete(request):
        body = await request.json()
        text = tokenizer.apply_chat_template(
            body["messages"], tools=body["tools"], add_generation_prompt=True, tokenize=False
        )
        ids = tokenizer.encode(text, add_special_tokens=False)
        async with http.post(f"{model_url}/generate", json={"input_ids": ids}) as response:
            written = tokenizer.decode((await response.json())["output_ids"])
        thought, call = re.search(r"<think>(.*)</think>.*<tool_call>(.*)</tool_call>", written, re.S).groups()
        function = json.loads(call)
        function["arguments"] = json.dumps(function["arguments"])
        calls = [{"id": f"call_{len(ids)}", "type": "function", "function": function}]
        message = {"role": "assistant", "reasoning_content": thought, "tool_calls": calls}
        return web.json_response({"choices": [{"message": message}], "usage": {"prompt_tokens": len(ids)}})

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with aiohttp.ClientSession() as http:
        await report_cpu(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", ["any"] * agents)


async def verifiers(model_url, folder, agents):
    """The interception server of verifiers 0.4, with its training client and Qwen3's renderer."""
    from verifiers.v1.clients.client import ModelContext
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.interception.server import InterceptionServer
    from verifiers.v1.session import RolloutSession
    from verifiers.v1.trace import Trace

    client = TrainClientConfig(
        base_url=f"{model_url}/v1",
        api_key_var="BENCHMARK_KEY",
        renderer={"name": "qwen3"},
        renderer_model_name=folder,
    )
    async with InterceptionServer() as server:
        traces = (Trace.model_construct(task=None, agent=None) for _ in range(agents))
        keys = [server.register(RolloutSession(ModelContext("any", client), trace))[0] for trace in traces]
        await report_cpu(f"{server.base_url}/v1", keys)


if __name__ == "__main__":
    name, model_url, folder, agents = sys.argv[1:]
    gateway = {"rollgym": rollgym, "plain": plain, "verifiers": verifiers}[name]
    asyncio.run(gateway(model_url, folder, int(agents)))
