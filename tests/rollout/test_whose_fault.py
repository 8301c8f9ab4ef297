"""Each kind of event at each edge, alone and in seeded pairs, among healthy episodes that run beside them.

The model's own events must end in a grade, and anybody else's in a failure that names that party.
"""

import asyncio
import json
import random
import re
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest
from aiohttp import web

import rollgym
from rollgym import (
    AgentEnv,
    ChatModel,
    Engine,
    Faults,
    Judge,
    Limits,
    Scorer,
    SGLangPolicy,
    Task,
    ToolEnv,
    ToolError,
    TooLong,
    Unavailable,
    mcp_tools,
    python_tool,
    search_tool,
    tool,
)
from tests.support import agents
from tests.support.chat import FakeChat, error, verdict
from tests.support.mcp_http import HttpCounter
from tests.support.retriever import FakeRetriever
from tests.support.serving import reset, serve
from tests.support.sglang import FakeSGLang

MODEL, NOBODY = "model", None
RAISED = {
    "an outage": ("service", Unavailable("out")),
    "a refusal": ("setup", rollgym.Refused("no")),
    "a bad setting": ("setup", rollgym.InputError("unusable")),
    "a bug": ("bug", KeyError("oops")),
}
REPLIES = {
    "503": ("service", lambda: error(503, "Down.")),
    "a rate limit": ("service", lambda: error(429, "Slow down.")),
    "a spent quota": ("setup", lambda: error(429, "Pay.", code="insufficient_quota")),
}
TOO_LONG = "This model's maximum context length is 8 tokens."
#: Whose fault each event is, by its edge.
SHARED = {
    "policy": {name: whose for name, (whose, _) in REPLIES.items()} | {"413": "setup", "rambling": MODEL},
    "judge": {name: whose for name, (whose, _) in REPLIES.items()}
    | {
        "too much text": MODEL,
        "a filter": MODEL,
        "a mention of <think>": NOBODY,
        "the form repeated": NOBODY,
    },
    "grade": {name: whose for name, (whose, _) in RAISED.items()} | {"too much text": MODEL},
}
ENVIRONMENT = {
    "areset": {name: whose for name, (whose, _) in RAISED.items()} | {"too much text": "setup"},
    "tool": {name: whose for name, (whose, _) in RAISED.items()}
    | {"a tool error": MODEL, "a hang": MODEL, "bad arguments": MODEL, "a native call": MODEL},
    "remote tool": {"a hang": "service"},
    "user": {name: whose for name, (whose, _) in REPLIES.items()} | {"too much text": MODEL},
    "retriever": {"503": "service", "a lost connection": "service", "a refused query": MODEL},
    "mcp": {"a handler's error": MODEL, "a lost session": "service", "502": "service", "401": "setup"},
    "sandbox": {"an endless program": MODEL, "an exit": MODEL},
    "aend": {"an outage": NOBODY},
}
GATEWAY = {
    "gateway": {
        "a swallowed refusal": "setup",
        "a refusal sent again": NOBODY,
        "no request": "setup",
        "an uncaught limit": MODEL,
        "a caught limit": MODEL,
    }
}
CALLS = {
    "bad arguments": "<act>{]</act>",
    "a native call": '<tool_call>{"name": "act", "arguments": {"number": 1}}</tool_call>',
    "a handler's error": '<count>{"reply": [200, "application/json", -32603]}</count>',
    "a lost session": '<count>{"reply": [404, "application/json", -32001]}</count>',
    "502": '<count>{"reply": [502, "text/html", 0]}</count>',
    "401": '<count>{"reply": [401, "application/json", -32000]}</count>',
    "an endless program": "<python>while True: pass</python>",
    "an exit": "<python>import os; os._exit(3)</python>",
}


class World:
    """Each case is a task, whose number stands in all that it sends. An edge asks here what to do with it."""

    def __init__(self, edges, seed):
        chance = random.Random(seed)
        events = [(edge, event) for edge, some in edges.items() for event in some]
        pairs = [dict(chance.sample(events, 2)) for _ in range(40)]
        self.edges, self.cases = edges, [*({edge: event} for edge, event in events), *pairs, *[{}] * 8]
        chance.shuffle(self.cases)
        self.tasks = [Task(id=n, prompt=f"case-{n}.") for n in range(len(self.cases))]
        #: For each case, whose fault each event was that it met.
        self.met = defaultdict(set)

    def event(self, edge, text):
        """What happens at this edge to the case that the text names."""
        if (named := re.search(r"case-(\d+)\.", text)) and (event := self.cases[int(named[1])].get(edge)):
            self.met[int(named[1])].add(self.edges[edge][event])
            return event
        return None

    async def in_code(self, edge, text):
        match self.event(edge, text):
            case "a hang":
                await asyncio.Future()
            case "a tool error":
                raise ToolError("wrong")
            case "too much text":
                raise TooLong("too long")
            case event if event in RAISED:
                raise RAISED[event][1]

    def reply(self, edge, text):
        match self.event(edge, text):
            case "413":
                return web.Response(status=413)
            case "too much text":
                return error(400, TOO_LONG)
            case "a filter":
                return error(400, "No.", code="content_filter")
            case event if event in REPLIES:
                return REPLIES[event][1]()

    def turn(self, prompt):
        """The model visits each edge that its case has an event for, and then gives the right answer."""
        name = re.search(r"case-(\d+)\.", prompt)
        case = self.cases[int(name[1])]
        if case.get("policy") == "rambling":
            return "ramble " * 300
        calls = {"remote tool": f"<far>{name[0]}</far>", "retriever": f"<search>{name[0]}</search>"}
        calls |= {"user": f"<ask>{name[0]}</ask>", "tool": '<act>{"number": 1}</act>'}
        visits = [edge for edge in case if edge in calls or edge in ("mcp", "sandbox")]
        if (made := prompt.count("\n<result>") + prompt.count("<information>")) >= len(visits):
            return "<answer>right</answer>"
        if case[edge := visits[made]] in CALLS:
            return CALLS[self.event(edge, name[0])]
        return calls[edge]

    def judge(self, body):
        material = body["messages"][-1]["content"]
        case = self.cases[int(re.search(r"case-(\d+)\.", material)[1])] if "case-" in material else {}
        # Only the policy's text can be too long, or trip the filter.
        if '"assistant"' not in material and SHARED["judge"].get(case.get("judge")) == MODEL:
            return verdict(body, "no")
        asides = {
            "a mention of <think>": "It has <think>. ",
            "the form repeated": verdict(body, "yes or no\n"),
        }
        return self.reply("judge", material) or asides.get(case.get("judge"), "") + verdict(body, "yes")

    def retriever(self, request, query):
        match self.event("retriever", query):
            case "503":
                return web.Response(status=503)
            case "a lost connection":
                return reset(request)
            case "a refused query":
                return web.Response(status=400)


def tool_env(world, user, retriever, mcp):
    class Everything(ToolEnv):
        @tool(timeout=1)
        async def act(self, number: int) -> str:
            return str(await world.in_code("tool", self.task.prompt))

        @tool(timeout=0.05, remote=True)
        async def far(self, text: str) -> str:
            return str(await world.in_code("remote tool", text))

        @tool
        async def ask(self, text: str) -> str:
            return await self.resources.reply(text)

        tools = (
            *(act, far, ask),
            search_tool(retriever.url, patience=0),
            mcp_tools(mcp.url, only="count"),
            python_tool(seconds=0.2),
        )

        @classmethod
        @asynccontextmanager
        async def connect(cls, options):
            async with ChatModel(user.base, patience=0) as model:
                yield model

        async def areset(self, task, *, seed=None):
            await world.in_code("areset", task.prompt)
            return await super().areset(task, seed=seed)

        async def grade(self, answer):
            await world.in_code("grade", self.task.prompt)
            return answer == "right"

        async def aend(self):
            await world.in_code("aend", self.task.prompt)

    return Everything


def agent_env(world):
    class Agent(AgentEnv):
        async def solve(self, task, endpoint):
            async def ask(**fields):
                return await agents.chat(
                    endpoint, [{"role": "user", "content": task.prompt}], tools=[], **fields
                )

            event = world.event("gateway", task.prompt)
            if event == "no request":
                return 1
            if event == "a refusal sent again":
                with suppress(agents.Refused):
                    await ask(n=2)
            await ask()
            if event == "a swallowed refusal":
                with suppress(agents.Refused):
                    await ask(n=2)
            with suppress(agents.Refused if event == "a caught limit" else ()):
                while event in ("a caught limit", "an uncaught limit"):
                    await ask()
            await world.in_code("grade", task.prompt)
            return 1

    return Agent


@pytest.mark.parametrize("player", ["tokens", "chat", "agent"])
async def test_no_episode_is_graded_for_anothers_fault_and_none_fails_for_its_own(smol, player):
    world = World(SHARED | (GATEWAY if player == "agent" else ENVIRONMENT), seed=player)
    with ExitStack() as stack:
        judge = stack.enter_context(serve(FakeChat(world.judge)))
        user = stack.enter_context(
            serve(FakeChat(lambda body: world.reply("user", json.dumps(body)) or "Hi"))
        )
        retriever = FakeRetriever(
            fault=lambda request, n: world.retriever(request, str(retriever.bodies[n - 1]))
        )
        stack.enter_context(serve(retriever))
        settings = {
            "limits": Limits(turn_tokens=150, turns=4),
            "faults": Faults("skip"),
            "scorer": Scorer(Judge(ChatModel(judge.base, patience=0), "It is right.")),
            "scorer_weight": 0.5,
            "max_failures": 1000,
        }
        if player == "chat":

            def say(body):
                prompt = "\n".join(message["content"] for message in body["messages"])
                return world.reply("policy", prompt) or world.turn(prompt)

            policy = ChatModel(stack.enter_context(serve(FakeChat(say))).base, patience=0)
        else:

            def sample(body):
                prompts[body["rid"]] = prompt = smol.decode(body["input_ids"])
                return smol.encode_text(world.turn(prompt))

            prompts = {}
            server = FakeSGLang(
                smol, sample, fault=lambda _, r: world.reply("policy", prompts[r["meta_info"]["id"]])
            )
            policy, settings["tokenizer"] = (
                SGLangPolicy(stack.enter_context(serve(server)).url, patience=0),
                smol,
            )

        async with HttpCounter() as mcp:
            env = agent_env(world) if player == "agent" else tool_env(world, user, retriever, mcp)
            async with Engine(policy, env, **settings) as engine:
                episodes = [episode async for episode in engine.stream(world.tasks)]

    assert len(episodes) == len(world.cases)
    for episode in episodes:
        case, met = world.cases[int(episode.task_id)], world.met[int(episode.task_id)]
        story = case, episode.status, episode.reason, episode.text
        assert len(case) != 1 or met, story
        if others := met - {MODEL, NOBODY}:
            assert episode.reward is None and episode.fault in others and episode.reason, story
        else:
            assert episode.reward is not None and episode.fault is None, story
            assert episode.reward == 1 or MODEL in met, story
