"""For tests of agents: a policy that writes Qwen's turns, and a check of what was kept against its log."""

import json
from collections import Counter
from functools import cache

import aiohttp

from rollgym import AgentEnv, Engine, Generation, Policy, Task, Trajectory
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from tests.support.vocabularies import family

HEADER = "<|im_start|>assistant\n"
QUESTION = Task(id="1", prompt="Count up from 0 with the tool.", answer="done")
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
ASK = {"role": "user", "content": QUESTION.prompt}


@cache
def tokenizer_of(template):
    return Tokenizer(family(template))


def call(name="add", *, xml=False, **arguments):
    """In Qwen3's form, with spacing that no client would write, or in Qwen3.5's."""
    if xml:
        parameters = "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    spaced = json.dumps(arguments, separators=(" ,  ", " :"))
    return f'<tool_call>\n{{"name": "{name}", "arguments": {spaced}}}\n</tool_call>'


def turn(thought, *parts):
    return f"<think>\n{thought}\n</think>\n\n" + "\n".join(parts)


def counting(template, turns=8, last="done"):
    """Calls in each turn but the last. Every third has words and two calls."""

    def script(number):
        xml = template.startswith("qwen3_5")
        if number == turns - 1:
            return turn("That is all.", last)
        calls = [call(a=number, b=b, xml=xml) for b in ((1, 2) if number % 3 == 1 else (1,))]
        return turn(f"Step {number}.", *(["Two at once, café.\n"] if len(calls) > 1 else []), *calls)

    return script


class Puppet(Policy):
    """Writes `script(number of the turn)`, or what is left of it, in ids that tokenising would not give."""

    def __init__(self, script):
        self.script = script if callable(script) else lambda number: script[min(number, len(script) - 1)]
        self.requests, self.log, self.released = [], [], []
        #: Awaited with each request and its generation. It may return another generation.
        self.before_reply = None

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        self.requests.append(request)
        text, begun = self.script(request.turn), self.tokenizer.decode(request.ids).rpartition(HEADER)[2]
        assert text.startswith(begun), (text, begun)
        ids = [*self._spell(text.removeprefix(begun)), self.tokenizer.eos_id]
        finish = "eos"
        if stop := find_stop(self.tokenizer, ids, request.stop):
            ids, finish = ids[: stop.kept], "stop"
        if len(ids) > request.max_tokens:
            ids, finish = ids[: request.max_tokens], "length"
        generation = Generation(ids, [-0.5] * len(ids), finish)
        if self.before_reply:
            generation = await self.before_reply(request, generation) or generation
        if generation.ids:
            self.log.append((tuple(request.ids), tuple(generation.ids)))
        return generation

    def release(self, key):
        self.released.append(key)

    def _spell(self, text):
        ids = []
        for token in self.tokenizer.encode([(text, True)]):
            word = self.tokenizer.decode([token])
            whole = self.tokenizer.is_control(token) or not word.isascii()
            ids += [token] if whole else [n for letter in word for n in self.tokenizer.encode_text(letter)]
        return ids


def assert_exact(episode, policy):
    """Each generation is kept once, whole, after just the ids that the policy was given."""
    trained = Counter()
    for sequence in episode.sequences:
        ids, mask = sequence.prompt_ids + sequence.response_ids, [0] * len(sequence.prompt)
        for segment in sequence.segments:
            if segment.origin == "policy":
                trained[tuple(ids[: len(mask)]), segment.ids] += 1
            mask += [int(segment.origin == "policy" and sequence.trained)] * len(segment.ids)
        assert sequence.loss_mask == mask[len(sequence.prompt) :]
    assert trained == Counter(policy.log)
    assert Trajectory.from_json(episode.to_json()).to_json() == episode.to_json()
    assert Audit(policy.tokenizer).check(episode) is None


def env_of(agent, **attributes):
    """An environment whose agent is `agent(endpoint)`. It earns 1 unless it returns a reward."""

    async def solve(self, task, endpoint):
        reward = await agent(endpoint)
        return 1.0 if reward is None else reward

    return type("Agent", (AgentEnv,), {"solve": solve, **attributes})


async def play(agent, script, template="qwen3", *, attributes=None, **settings):
    """Plays one episode and checks its tokens. Returns it, and the policy."""
    policy = script if isinstance(script, Policy) else Puppet(script)
    env = env_of(agent, **attributes or {})
    async with Engine(policy, env, tokenizer=tokenizer_of(template), **settings) as engine:
        episode = await engine.run(QUESTION)
    assert_exact(episode, policy)
    return episode, policy


class Refused(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status, self.error = status, body["error"]


async def post(endpoint, body, route="chat/completions", **headers):
    headers = {"Authorization": f"Bearer {endpoint.key}", **headers}
    sent = {"data": body} if isinstance(body, bytes) else {"json": body}
    async with aiohttp.request("POST", f"{endpoint.url}/{route}", headers=headers, **sent) as response:
        if response.status != 200:
            raise Refused(response.status, await response.json())
        return await (response.json() if response.content_type == "application/json" else response.text())


async def chat(endpoint, messages, headers=None, **fields):
    """The assistant's message."""
    reply = await post(endpoint, {"messages": messages, "tools": [ADD], **fields}, **headers or {})
    return reply["choices"][0]["message"]


def results(message):
    return [
        {"role": "tool", "tool_call_id": made["id"], "content": f"sum {add(made['function']['arguments'])}"}
        for made in message.get("tool_calls") or ()
    ]


def add(arguments):
    return sum(json.loads(arguments).values())


def causes(episode):
    return [sequence.cause for sequence in episode.later_sequences]
