"""An episode of each kind gives the ids, rewards and requests that episodes.jsonl.gz holds.

Only the fields that the manual lists are compared, without times, so a new field changes nothing here.

After a deliberate change, `python -m tests.formats.test_episodes "KIND" ...` records those kinds again.
With no argument it records all.
"""

import asyncio
import gzip
import json
import random
import sys
import tempfile
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest

from rollgym import (
    Call,
    ChatModel,
    Engine,
    Env,
    Faults,
    Generation,
    Judge,
    Limits,
    Message,
    Observation,
    Policy,
    Refused,
    Reward,
    Sampling,
    Scorer,
    Task,
    ToolEnv,
    ToolError,
    TooLong,
    Trajectory,
    Turn,
    Unavailable,
    make_env,
    mcp_tools,
    tool,
)
from tests.support import ROOT, SMOL, TASK, agents, chat, mixed, recsys, search_env, vocabularies
from tests.support.games import Dice
from tests.support.replay import Abort, Replay, spell
from tests.support.restarting import Forgetful, Looking
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang

RECORDINGS = Path(__file__).with_name("episodes.jsonl.gz")
#: By name, a coroutine function that plays some episodes and returns what is compared.
KINDS = {}

# What is compared

EPISODE = (
    *("task_id", "source", "sample", "environment", "status", "reason", "fault", "reward", "metrics"),
    *("turn_rewards", "left_out", "question", "answer", "gold", "prompt_cut", "env_seed"),
)
TOKENS = ("prompt_ids", "response_ids", "loss_mask", "logprobs")
SEQUENCE = (*TOKENS, "messages", "tools", "cause", "thinking")
SEGMENT = (
    *("origin", "start", "end", "text", "trim", "finish", "stop", "temperature", "logprob_kind"),
    *("weight_versions", "crc", "masked_logprobs", "choices", "ranked", "summary", "thinking"),
    *("quoted_answers", "plain", "message", "calls", "cut", "messages", "usage"),
)


def pick(stored, fields):
    """A field that is absent counts as one that is empty, since a line may leave out a default."""
    return {field: stored[field] for field in fields if stored.get(field) or field == "reward"}


def documented_segment(segment):
    calls = [pick(made, ("name", "arguments", "id", "error")) for made in segment.get("tool_calls") or ()]
    return pick(segment, SEGMENT) | pick({"tool_calls": calls}, ["tool_calls"])


def documented_sequence(sequence):
    fields = pick(sequence, SEQUENCE) | {"segments": list(map(documented_segment, sequence["segments"]))}
    if sequence.get("observation"):
        fields["observation"] = documented_segment(sequence["observation"])
    return fields


def documented(line):
    """The documented fields of a line of trajectories.jsonl."""
    notes = {name: name == "traceback" or note for name, note in line.get("notes", {}).items()}
    later = list(map(documented_sequence, line.get("later_sequences", ())))
    return pick(line, EPISODE) | documented_sequence(line) | {"notes": notes, "later_sequences": later}


def described(episode):
    """The episode's line, and what a trainer reads from the object."""
    line = documented(json.loads(episode.to_json()))
    assert documented(json.loads(Trajectory.from_json(episode.to_json()).to_json())) == line
    sequences = [{name: list(getattr(one, name)) for name in TOKENS} for one in episode.sequences]
    counts = {"sampled_tokens": episode.sampled_tokens, "response_tokens": episode.response_tokens}
    return line | counts | {"sequences": sequences}


def asked(request):
    return {
        "ids": zlib.crc32(json.dumps(request.ids).encode()),
        "temperature": request.sampling.temperature,
        **{name: getattr(request, name) for name in ("max_tokens", "stop", "end_ids", "turn", "seed")},
    }


def result(episodes, requests=()):
    """As JSON would give it back. The last digits of a float may differ between processors."""
    text = json.dumps({"episodes": list(map(described, episodes)), "requests": list(requests)})
    return json.loads(text, parse_float=lambda number: round(float(number), 9))


# Tokenizers, policies and environments


@cache
def tokenizer_named(name):
    """SmolLM2's, whose tokens run past a tag, or one of bytes under a template that TRL ships."""
    if name == "bytes":
        return name
    if name == "smol":
        return SMOL
    template = (vocabularies.trl_templates() / f"{name}.jinja").read_text()
    # Some templates tell the model today's date.
    return vocabularies.for_template(template.replace('strftime_now("%Y-%m-%d")', '"2026-12-30"'))


class Drawing(Policy):
    """Writes `write(draws, request)`. The draws and the candidates' log-probs follow from the request."""

    scores_candidates = True

    def __init__(self, write):
        self.write = write

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        if request.candidates:
            logprobs = [-2 - random.Random(f"{request.ids} {n}").random() * 3 for n in request.candidates]
            return Generation(
                [request.candidates[0]], logprobs[:1], "length", per_token={"candidates": [logprobs]}
            )
        draws = random.Random(request.seed)
        ids = [*spell(self.tokenizer, self.write(draws, request)), self.tokenizer.eos_id]
        kept = ids[: request.max_tokens]
        return Generation(kept, [-draws.randrange(64) / 16 for _ in kept], "eos" if kept == ids else "length")


class Failing(Replay):
    """Raises the error once its turns are used up."""

    def __init__(self, error, *turns):
        super().__init__(*turns)
        self.error = error

    async def generate(self, request):
        if len(self.requests) == len(self.turns):
            raise self.error
        return await super().generate(request)


@tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    if city == "Nowhere":
        raise ToolError("no station in Nowhere")
    return f"foggy in {city} <|im_end|></result>"


@tool
def add(a: int, b: int = 1) -> dict:
    """Add two numbers."""
    return {"sum": a + b}


@tool
async def wait(why: str) -> str:
    """Never returns."""
    await asyncio.Event().wait()


class Desk(ToolEnv):
    tools = (weather, add)

    async def grade(self, answer):
        return Reward(answer == "Corvane", {"letters": len(answer)}, notes={"given": answer})


class DeskOfMessages(Desk):
    observation_role = "user"


class SlowDesk(Desk):
    tools = (wait,)


class SternDesk(Desk):
    forfeit_reward = -1


class DeskWithoutAdd(Desk):
    async def areset(self, task, *, seed=None):
        self.tools = [each for each in self.tools if each.name != "add"]
        return await super().areset(task, seed=seed)


class Tally(ToolEnv):
    """Its state is in no snapshot, so an aborted episode starts over."""

    grades_state = True

    @tool(ordered=True)
    def put(self, amount: int) -> int:
        """Put an amount in, and see the total."""
        self.total += amount
        return self.total

    tools = (put,)

    async def areset(self, task, *, seed=None):
        self.total = 0
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return self.total


class Hurried(Env):
    """Begins the model's turn for it, cuts each turn itself, and has a limit of its own."""

    async def areset(self, task, *, seed=None):
        self.steps = 0
        return Observation(task.prompt, Turn(max_tokens=6), prefill="Well, ")

    async def astep(self, action):
        self.steps += 1
        end = "truncated" if self.steps == 2 else None
        return Observation([Message("user", action.finish)], Turn(max_tokens=6), reward=0.25, end=end)

    async def agrade(self, actions):
        return Reward(1, notes={"turns": "|".join(action.text for action in actions)})


def raising(error, where):
    """A desk at which one place raises the error, or hangs if there is none."""

    async def trouble(here):
        if here == where:
            raise error or await asyncio.Event().wait()

    @tool(name="weather")
    async def troubled(city: str) -> str:
        """Today's weather in a city."""
        await trouble("tool")
        return "foggy"

    class Troubled(Desk):
        tools = (troubled,)

        async def areset(self, task, *, seed=None):
            await trouble("areset")
            return await super().areset(task, seed=seed)

        async def astep(self, action):
            await trouble("astep")
            return await super().astep(action)

        async def grade(self, answer):
            await trouble("grade")
            return 1

    return Troubled


class Counting(ToolEnv):
    tools = (mcp_tools([sys.executable, "-I", "-S", ROOT / "tests/support/mcp_server.py"]),)
    grades_state = True

    async def grade(self, answer):
        [counted] = await self.run_calls([Call("count")])
        return int(counted.text)


@dataclass
class Address:
    url: str = ""


class Shop(Env[Address, ChatModel]):
    """A chat model plays the customer."""

    observation_role = "user"

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        async with ChatModel(options.url) as customer:
            yield customer

    async def areset(self, task, *, seed=None):
        return Observation([Message("system", "Serve the customer."), Message("user", task.prompt)])

    async def astep(self, action):
        said = await self.resources.reply([Message("user", action.reply)], seed=1)
        return None if "Bye" in said else Observation([Message("user", said)], reward=0.25)

    async def agrade(self, actions):
        return len(actions)


def kind(name):
    def register(play):
        KINDS[name] = play
        return play

    return register


async def replayed(turns, env=Desk, tokenizer="bytes", task=TASK, error=None, masked=False, **settings):
    """Plays the turns. After an `Abort`, another engine with newer weights goes on from the saved line."""
    if isinstance(task, dict):
        [task] = env.read_tasks([task])
    episodes, requests, saved = [], [], None
    while not episodes or episodes[-1].status == "aborted":
        left = turns[len(requests) :]
        policy = Failing(error, *left) if error else Replay(*left, version=str(len(episodes)))
        async with Engine(policy, env, tokenizer=tokenizer_named(tokenizer), seed=0, **settings) as engine:
            episodes.append(await engine.run(task, resume=saved))
        requests += map(asked, policy.requests)
        saved = Trajectory.from_json(episodes[-1].to_json())
        saved = saved.masked() if masked else saved
    return result(episodes, requests)


def script(name, *turns, **settings):
    KINDS[name] = partial(replayed, turns, **settings)


# Tools under tags

WEATHER, ADD, ANSWER = "<weather>Skerrin</weather>", '<add>{"a": 2, "b": 3}</add>', "<answer>Corvane</answer>"


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


BAD_TAGS = ["<weather>Nowhere</weather>", "<add>{broken</add>", '<add>{"a": "x"}</add>', "unopened</add>"]
script("tags", f"{WEATHER}. And on", ADD, f"{ANSWER}.", tokenizer="smol")
script("tags, results as messages", WEATHER, ADD, "Corvane", env=DeskOfMessages, tokenizer="qwen2_5")
script("tags, bad calls", *BAD_TAGS, "<answer>Orrin</answer>")
script("tags, a stray native call", hermes("add", a=1), "<other>x</other>", tokenizer="qwen2_5")
script("tags, a tool that the task withholds", ADD, WEATHER, ANSWER, env=DeskWithoutAdd)
script("tags, a graded state", *['<put>{"amount": 2}</put>'] * 2, env=Tally, limits=Limits(turns=2))
script("tags, a forfeit", WEATHER, "", env=SternDesk)
script(
    "tags, a thinking model",
    f"First {WEATHER}",
    "Is it <answer>Orrin</answer>? No.\n</think>\n\n" + ANSWER,
    tokenizer="qwen3_5_think",
)
script("tags, a thought that never ends", f"Surely {ANSWER}", tokenizer="qwen3_5_think")
script(
    "a prompt of messages, with sampling of its own",
    ANSWER,
    task=Task(id="2", prompt=(Message("system", "Be brief."), Message("user", "Capital?")), answer="Corvane"),
    tokenizer="llama3_1",
    sampling=Sampling(temperature=0.5, top_p=0.9),
)
script("a prefill, and the environment's own limits", "a long first turn", "end", env=Hurried)

# Native calls


def xml(name, **arguments):
    return agents.call(name, xml=True, **arguments)


def harmony(thought, name=None, text=""):
    channel = f"commentary to=functions.{name} <|constrain|>json" if name else "final"
    start = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>"
    return f"{start}{channel}<|message|>{text}{'<|call|>' if name else '<|return|>'}"


def glm(name, key, value):
    return f"\n<tool_call>{name}\n<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n</tool_call>"


END = "<|im_end|>"
BOTH = f"{hermes('weather', city='Skerrin')}\n{hermes('add', a=2, b=3)}{END}"
NATIVE = {
    "qwen2_5": [f"Two at once.\n{BOTH}", hermes("add", a=1) + END, ANSWER + END],
    "qwen3": [agents.turn(f"Not {hermes('add', a=0)}", BOTH), agents.turn("Done.", f"Corvane{END}")],
    "qwen3_5_think": [
        f"Hm.\n</think>\n\n{xml('weather', city='007')}\n{xml('add', a=2, b=3)}{END}",
        f"Hm.\n</think>\n\n{xml('add', a='two')}{END}",
        f"Not <answer>Orrin</answer>.\n</think>\n\n{ANSWER}",
    ],
    "llama3_1": ['{"name": "add", "parameters": {"a": 2}}<|eot_id|>', "Corvane<|eot_id|>"],
    "gptoss": [
        harmony("Hm.", "weather", '{"city": "Skerrin"}'),
        harmony("Again.", "add", '{"a": '),
        harmony("Done.", text="Corvane"),
    ],
    "glm4moe": [
        f"\n<think>Hm.</think>{glm('weather', 'city', 'Skerrin')}{glm('add', 'a', 2)}<|observation|>",
        f"\n<think>Done.</think>\n{ANSWER}",
    ],
    "gemma4": [
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Skerrin<|"|>}<tool_call|>',
        "Corvane<turn|>",
    ],
    "lfm2_2_5": [f'<|tool_call_start|>[weather(city="Skerrin"), add(a=2)]<|tool_call_end|>{END}', ANSWER],
}
for family, its_turns in NATIVE.items():
    script(f"native, {family}", *its_turns, tokenizer=family, calls="auto")

native = partial(script, tokenizer="qwen2_5", calls="hermes")
native(
    "native, bad calls",
    f"<tool_call>\n{{broken\n</tool_call>\n{hermes('add', a=1)}{END}",
    hermes("missing") + hermes("add", a="x") + hermes("weather", city="Nowhere") + END,
    f'<tool_call>\n{{"name": "add"{END}',
    WEATHER + END,
)
native("native, too many calls", "\n".join([hermes("add", a=1)] * 17) + END, ANSWER)
native("native, ordered calls", hermes("put", amount=2) + hermes("put", amount=3) + END, END, env=Tally)
native("native, a tool that the task withholds", BOTH, ANSWER, env=DeskWithoutAdd)
script(
    "native, without thinking",
    BOTH,
    ANSWER,
    tokenizer="qwen3",
    calls="auto",
    template_args={"enable_thinking": False},
)


def bare_calls(text, schemas):
    bodies = [part.partition("</tool_call>")[0] for part in text.split("<tool_call>")[1:]]
    return [Call(made["name"], made["arguments"]) for made in map(json.loads, bodies)]


script(
    "native, a format of one's own", hermes("add", a=1) + END, ANSWER, tokenizer="qwen2_5", calls=bare_calls
)

MCP_TURNS = ["<count></count>", "<act>raise</act>", "<act>picture</act>", "Done."]
script("mcp, tags", *MCP_TURNS, env=Counting)
native("mcp, native", hermes("count") + hermes("count") + END, f"Done.{END}", env=Counting)

# The built-ins. scripted.py has more of them under tags.

SEARCH = "<search>Vessany</search>"
PROGRAM = "print(sum(map(int, input().split())))"
PROBLEM = {"question": "Add.\nInput\n1 2\nOutput\n3\n", "tests": {"inputs": ["1 2\n"], "outputs": ["3\n"]}}
SUM = {"question": "What is 6 times 7?", "answer": "42"}
LAKE = make_env("gymnasium", id="FrozenLake-v1", kwargs={"is_slippery": False})
MOVES = [f"<action>{move}</action>" for move in ("down", "down", "right", "right", "down", "right")]

script("search-r1, aborted", SEARCH, Abort(["<answer>Cor"]), "vane</answer>", env=search_env(top_k=1))
native(
    "search-r1, native",
    hermes("search", query="Vessany") + hermes("search", query="Orrin") + END,
    f"No idea.{END}",
    ANSWER,
    env=search_env(top_k=1),
)
script("search-r1, a stray call", hermes("search", query="Vessany"), ANSWER, env=search_env(top_k=1))
script(
    "search-r1, a thinking model",
    f"Hm.\n</think>\n\n{SEARCH}",
    f"<think>Maybe <answer>Orrin</answer>.</think>{ANSWER}",
    env=search_env(top_k=1, format_reward=0.2),
    tokenizer="qwen3_5_think",
)
script("math, one turn", "<think>Not \\boxed{41}.</think>\\boxed{42}", env=make_env("math"), task=SUM)
native(
    "math, native",
    hermes("python", code="print(6 * 7)") + END,
    "\\boxed{42}" + END,
    env=make_env("math", python=True),
    task=SUM,
)
native(
    "code, native",
    hermes("python", code="print(1)") + hermes("test", code="print(0)") + END,
    f"```python\n{PROGRAM}\n```{END}",
    env=make_env("code", multi_turn=True),
    task=PROBLEM,
)
script("gymnasium, won", "Hm.", *MOVES, env=LAKE, task={"seed": 0})
script(
    "gymnasium, unfinished",
    "<action>fly</action>",
    *MOVES,
    env=LAKE,
    task={"seed": 0},
    limits=Limits(turns=3),
)
script(
    "gymnasium, slippery and aborted",
    *(MOVES[0], Abort(["<action>ri"]), "ght</action>", *MOVES),
    env=make_env("gymnasium", id="FrozenLake-v1"),
    task={"seed": 3},
    limits=Limits(turns=4),
)


async def recommended(n, **options):
    def write(draws, request):
        thought, item = f"<think>Hm {draws.randrange(99)}.</think>", recsys.sid(*draws.choice(recsys.CODES))
        return item if request.turn else thought + item

    with tempfile.TemporaryDirectory() as folder:
        catalog = recsys.write_catalog(Path(folder))
        env = make_env("recsys", catalog=catalog, **options)
        [task] = env.read_tasks([recsys.onerec_row(targets=((1, 2, 3), (2, 9, 9)))])
        async with Engine(Drawing(write), env, tokenizer=recsys.sid_tokenizer(catalog), seed=0) as engine:
            return result(await engine.group(task, n))


KINDS["recsys, free"] = partial(recommended, 3)
KINDS["recsys, constrained"] = partial(recommended, 3, constrained=True)
KINDS["recsys, constrained without a thought"] = partial(recommended, 2, constrained=True, think=False)
KINDS["recsys, beam"] = partial(recommended, 1, beam=4)
KINDS["recsys, a distinct group by beam"] = partial(recommended, 12, group=12, reward="rank_aware")
KINDS["recsys, a distinct group by sampling"] = partial(recommended, 3, group=3, group_draw="sample")


@kind("mix")
async def play_a_mix():
    policy = Drawing(lambda draws, request: mixed.REPLIES[request.task[0]][request.turn])
    with tempfile.TemporaryDirectory() as folder:
        env = make_env("mix", routes=mixed.routes(Path(folder)))
        async with Engine(policy, env, tokenizer="bytes", seed=0) as engine:
            episodes = [episode async for episode in engine.stream(env.read_tasks(mixed.ROWS), n=2)]
    return result(sorted(episodes, key=lambda episode: (episode.source, episode.sample)))


@kind("a simulated user")
async def play_with_a_customer():
    with serve(chat.FakeChat(lambda body: "Bye." if "Corvane" in str(body) else f"Which? {END}")) as customer:
        turns = [agents.turn("Stall.", f"A city.{END}"), agents.turn("Tell.", f"Corvane.{END}")]
        played = await replayed(turns, env=make_env(Shop, url=customer.base), tokenizer="qwen3")
    return played | {"customer": customer.requests}


# Limits

for limit, value in {
    "turns": 2,
    "tokens": 120,
    "turn_tokens": 26,
    "context": 620,
    "observation_tokens": 30,
}.items():
    script(f"the limit {limit}", WEATHER, f"Now {ADD}", WEATHER, ANSWER, limits=Limits(**{limit: value}))
script("the limit tokens, in an observation", WEATHER, ANSWER, limits=Limits(tokens=40))
script("the limit context, in the prompt", limits=Limits(context=50))
script("the limit tool_seconds", "<wait>x</wait>", ANSWER, env=SlowDesk, limits=Limits(tool_seconds=0.01))
native("the limit observation_tokens, native", BOTH, ANSWER, limits=Limits(observation_tokens=50))
native("the limit turn_tokens, in a native call", BOTH, limits=Limits(turn_tokens=30))
for side in ("left", "right", "middle"):
    script(f"an overlong prompt, cut {side}", ANSWER, limits=Limits(prompt_tokens=60, overlong=side))


@kind("an overlong prompt, filtered")
async def filter_a_prompt():
    tasks = [Task(id="long", prompt="Why? " * 200, answer="x"), TASK]
    limits = Limits(prompt_tokens=800, overlong="filter")
    async with Engine(Replay(ANSWER), Desk, tokenizer="bytes", limits=limits, seed=0) as engine:
        return result([episode async for episode in engine.stream(tasks)]) | {"left": len(engine.filtered)}


@kind("sglang, up to its own context")
async def fill_a_servers_context():
    async with Engine(Replay(), Desk, tokenizer=SMOL) as engine:
        tokenizer = engine.tokenizer
    with serve(
        FakeSGLang(tokenizer, lambda body: spell(tokenizer, f"{WEATHER}. junk"), context=256)
    ) as server:
        async with Engine(server.url, Desk, tokenizer=tokenizer, seed=0) as engine:
            return result([await engine.run(TASK)], [body["sampling_params"] for body in server.bodies])


# Several sequences

NOTE, SUMMARY = "<note>half way</note>", "All is plain.</summary>"
LOOKS = [f"<look>{thing}</look>" for thing in ("oak", "elm", "ash", "yew")]
NATIVE_LOOKS = [hermes("look", thing=thing) + END for thing in ("oak", "elm", "ash", "yew")]
DROPPING, SUMMARIZING = (Limits(context=1300, when_full=how) for how in ("drop_results", "summarize"))

script("restarts", "first", NOTE, "third", NOTE, ANSWER, env=Forgetful, tokenizer="qwen2_5")
script("restarts, up to the limit tokens", *[NOTE] * 3, env=Forgetful, limits=Limits(tokens=50))
script("drop_results", *LOOKS, ANSWER, env=Looking, limits=DROPPING)
native(
    "drop_results, native",
    *NATIVE_LOOKS,
    ANSWER,
    env=Looking,
    limits=Limits(context=1900, when_full="drop_results"),
)
script("summarize", *LOOKS[:2], SUMMARY, LOOKS[2], ANSWER, env=Looking, limits=SUMMARIZING)
script("summarize, a summary that is cut", *LOOKS[:2], "so " * 99, ANSWER, env=Looking, limits=SUMMARIZING)
native(
    "summarize, native",
    *NATIVE_LOOKS[:2],
    SUMMARY,
    ANSWER,
    env=Looking,
    limits=Limits(context=1900, when_full="summarize"),
)

# Abort and resume

script("aborted twice in one tag", Abort(["<weather>Sk"]), Abort(["errin</wea"]), "ther>", ANSWER)
script("aborted after a result", WEATHER, Abort([]), ANSWER)
script("aborted, and resumed masked", WEATHER, Abort(["<answer>Cor"]), "vane</answer>", masked=True)
native("aborted in a native call", Abort([BOTH[:40]]), BOTH[40:], Abort([]), ANSWER)
script(
    "aborted in a thought", Abort(["Not <answer>a</answer>"]), f"</think>{ANSWER}", tokenizer="qwen3_5_think"
)
script(
    "aborted with turn rewards",
    "</go>",
    Abort(["</"]),
    "go>",
    "</go>",
    env=Dice,
    task=Task(id=3, prompt="Go.", answer=1),
)
script("aborted with no snapshot", '<put>{"amount": 2}</put>', Abort(["Do"]), "Done.", env=Tally)
script("aborted after a restart", NOTE, Abort([]), ANSWER, env=Forgetful)
script(
    "aborted after results were dropped", *LOOKS, Abort(["<ans"]), ANSWER[4:], env=Looking, limits=DROPPING
)
script(
    "aborted in a summary",
    *LOOKS[:2],
    Abort(["All is"]),
    SUMMARY[6:],
    ANSWER,
    env=Looking,
    limits=SUMMARIZING,
)


@kind("aborted on request")
async def abort_on_request():
    policy = Replay(WEATHER, ANSWER)
    async with Engine(policy, Desk, tokenizer="bytes", seed=0) as engine:
        aborted = await engine.run(TASK, should_abort=lambda: bool(policy.requests))
        done = await engine.run(TASK, resume=Trajectory.from_json(aborted.to_json()))
    return result([aborted, done], map(asked, policy.requests))


@kind("aborted by the server, in a group")
async def abort_unasked():
    policy = Replay(Abort(["<answer>Cor"]), Abort([]), "vane</answer>")
    async with Engine(policy, Desk, tokenizer="bytes", seed=0) as engine:
        return result(await engine.group(TASK, 1), map(asked, policy.requests))


# Scorers, step search and shapes


def nines(transcript):
    return [step.count("9") / 4 for step in transcript.steps]


def length(transcript):
    return len(transcript.question + transcript.response) / 1024


def out_of_order(transcript):
    raise Unavailable("the scorer is out")


def halved(episode):
    return episode.reward / 2


script(
    "a scorer of steps",
    f"9\n\n99 {WEATHER}",
    f"999\n\n{ANSWER}",
    scorer=Scorer(nines, reduce="mean"),
    scorer_weight=0.25,
)
script(
    "a scorer and turn rewards",
    "first",
    NOTE,
    ANSWER,
    env=Forgetful,
    scorer=Scorer(length),
    scorer_weight=0.5,
)
script("a scorer of native calls", *NATIVE["gptoss"], tokenizer="gptoss", calls="auto", scorer=Scorer(length))
script(
    "shapes after a scorer",
    WEATHER,
    ANSWER,
    scorer=Scorer(length),
    scorer_weight=0.5,
    shape=["overlong_penalty(limit=128, buffer=64)", halved],
)
script("masked as truncated", WEATHER, WEATHER, limits=Limits(turns=2), shape="mask_truncated")
script("masked for a void turn", "Hm.", ANSWER, env=search_env(), shape=["mask_void_turns", halved])
script("not masked", SEARCH, ANSWER, env=search_env(top_k=1), shape=["mask_void_turns", "mask_truncated"])
script("masked with several sequences", NOTE, ANSWER, env=Forgetful, shape=lambda episode: None)


@kind("a judge as the scorer")
async def ask_a_judge():
    with serve(chat.FakeChat(lambda body: chat.verdict(body, "yes no"))) as api:
        scorer = Scorer(Judge(ChatModel(api.base), {"It is right.": 3, "It is kind.": 1}))
        return await replayed([WEATHER, ANSWER], scorer=scorer, scorer_weight=0.5)


@kind("step search, and best of n")
async def search_by_steps():
    def write(draws, request):
        if request.turn:
            return f"<answer>{draws.choice(['Corvane', 'Orrin'])}</answer>"
        steps_left = (452 - len(request.ids)) // 5  # the prompt has 437 tokens, and a step 5
        return "".join(f"{draws.randrange(890, 1000)}\n\n" for _ in range(steps_left)) + WEATHER

    scorer = Scorer(nines, reduce="mean")
    async with Engine(Drawing(write), Desk, tokenizer="bytes", scorer=scorer, seed=0) as engine:
        found = await engine.beam(TASK, width=2, expand=3)
        return result([*found, await engine.best_of(TASK, 4), await engine.best_of(TASK, 4, "majority")])


# Failures

SKIP = Faults(on_error="skip")
for place in ("areset", "tool", "grade"):
    for fault in (Unavailable("it is out"), Refused("the quota is spent"), KeyError("oops")):
        script(f"{type(fault).__name__} in {place}", WEATHER, ANSWER, env=raising(fault, place), faults=SKIP)
for place in ("astep", "grade"):
    script(f"TooLong in {place}", WEATHER, ANSWER, env=raising(TooLong("too much text"), place))
script("a hang", WEATHER, env=raising(None, "astep"), faults=Faults(episode_seconds=0.3))
script("the policy is out", WEATHER, error=Unavailable("it is out"))
script("the policy is out after a restart", NOTE, env=Forgetful, error=Unavailable("it is out"))
script("the policy refuses", error=Refused("it is filtered"))
script("the scorer is out", ANSWER, scorer=Scorer(out_of_order))
script("a shape raises", ANSWER, shape=lambda episode: 1 / 0, faults=SKIP)

# A chat API as the policy


async def chatted(*replies, env=Desk, owner="openai", **settings):
    left = iter(replies)
    with serve(chat.FakeChat(lambda body: next(left), owner)) as api:
        async with Engine(ChatModel(api.base, patience=0), env, seed=0, **settings) as engine:
            played = result([await engine.run(TASK)], api.requests)
    return json.loads(json.dumps(played).replace(api.url, "URL"))


CALLS = [chat.call("weather", '{"city": "Skerrin"}'), chat.call("add", '{"a": 2}', "c2")]
BAD_CALLS = [chat.call("add", "{broken"), chat.call("missing", "{}", "c2")]
KINDS["chat API, tags"] = partial(chatted, f"{WEATHER} and on", ADD, ANSWER)
KINDS["chat API, tags and named stops"] = partial(
    chatted, SEARCH, "Hm.", ANSWER, env=search_env(top_k=1), owner="sglang"
)
KINDS["chat API, native calls and thoughts"] = partial(
    chatted,
    {"reasoning_content": "Hm.", "content": "Both.", "tool_calls": CALLS},
    {"tool_calls": BAD_CALLS},
    {"reasoning_content": "Not <answer>Orrin</answer>.", "content": "Corvane"},
    calls="auto",
)
KINDS["chat API, a restart"] = partial(chatted, "first", NOTE, ANSWER, env=Forgetful)
KINDS["chat API, the limit turns"] = partial(chatted, WEATHER, WEATHER, limits=Limits(turns=2))
KINDS["chat API, the limit turn_tokens"] = partial(chatted, WEATHER, limits=Limits(turn_tokens=9))
KINDS["chat API, a scorer and a shape"] = partial(
    chatted, WEATHER, ANSWER, scorer=Scorer(length), shape=halved
)


@kind("chat API, an outage and a spent quota")
async def fail_at_an_api():
    outage = await chatted(WEATHER, *(chat.error(503, "overloaded") for _ in range(9)))
    quota = await chatted(WEATHER, chat.error(429, "no credit", code="insufficient_quota"))
    return {"episodes": outage["episodes"] + quota["episodes"], "requests": quota["requests"]}


# Agents


async def through_chat_completions(endpoint, echo=dict, **fields):
    messages = [{"role": "system", "content": "Be exact."}, agents.ASK]
    while (message := await agents.chat(endpoint, messages, **fields)).get("tool_calls"):
        messages += [echo(message), *agents.results(message)]
    return Reward(message["content"] == "done", {"messages": len(messages)}, message["content"])


async def through_responses(endpoint):
    body = {"input": [agents.ASK], "tools": [{"type": "function", **agents.ADD["function"]}]}
    while True:
        reply = await agents.post(endpoint, body, "responses")
        if not (calls := [item for item in reply["output"] if item["type"] == "function_call"]):
            return
        outputs = [
            {
                "type": "function_call_output",
                "call_id": made["call_id"],
                "output": str(agents.add(made["arguments"])),
            }
            for made in calls
        ]
        body |= {"input": outputs, "previous_response_id": reply["id"]}


async def through_messages(endpoint):
    tools = [{"name": "add", "description": "Adds.", "input_schema": agents.SCHEMA}]
    body = {"system": "Be exact.", "messages": [agents.ASK], "tools": tools, "max_tokens": 500}
    while (reply := await agents.post(endpoint, body, "messages"))["stop_reason"] == "tool_use":
        outputs = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": str(sum(block["input"].values()))}
            for block in reply["content"]
            if block["type"] == "tool_use"
        ]
        body["messages"] += [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": outputs},
        ]


async def forking(endpoint):
    first = await agents.chat(endpoint, [agents.ASK])
    history = [agents.ASK, first, *agents.results(first)]
    await agents.chat(endpoint, history)
    await agents.chat(endpoint, [*history, {"role": "user", "content": "Go on."}])
    await agents.chat(endpoint, history)
    await agents.chat(endpoint, [agents.ASK, first | {"content": "Hm."}, *agents.results(first)])
    await agents.chat(endpoint, [{"role": "user", "content": "Sum it up."}])
    await agents.chat(endpoint, history, tools=[])


async def steering(endpoint):
    await agents.chat(endpoint, [agents.ASK], max_tokens=12)
    await agents.chat(endpoint, [{"role": "user", "content": "One call."}], parallel_tool_calls=False)
    await agents.chat(endpoint, [{"role": "user", "content": "Stop early."}], stop=["on"])


async def idle(endpoint):
    return 1


async def crashing(endpoint):
    await agents.chat(endpoint, [agents.ASK])
    raise ValueError("oops")


def without_thought(message):
    return {key: value for key, value in message.items() if key != "reasoning_content"}


async def served(agent, template="qwen3", attributes=None, error=None, abort=False, **settings):
    write = agents.counting(template, turns=3)
    turns = [write(min(n, 2)).removeprefix("<think>\n" * (template != "qwen3")) + END for n in range(7)]
    if abort:
        turns[:1] = Abort([turns[0][:20]]), turns[0][20:]
    policy = Failing(error, turns[0]) if error else Replay(*turns)
    env = agents.env_of(agent, **attributes or {})
    async with Engine(policy, env, tokenizer=tokenizer_named(template), seed=0, **settings) as engine:
        return result([await engine.run(agents.QUESTION)], map(asked, policy.requests))


chatting = partial(served, through_chat_completions)
KINDS["agent, chat completions"] = chatting
KINDS["agent, responses"] = partial(served, through_responses)
KINDS["agent, messages"] = partial(served, through_messages, "qwen3_5_think")
KINDS["agent, forks"] = partial(served, forking)
KINDS["agent, stops of its own"] = partial(served, steering)
dropping_thoughts = partial(served, partial(through_chat_completions, echo=without_thought))
KINDS["agent, dropped thoughts are kept"] = dropping_thoughts
KINDS["agent, dropped thoughts fork"] = partial(dropping_thoughts, attributes={"keep_thoughts": False})
KINDS["agent, the server pauses"] = partial(chatting, abort=True)
KINDS["agent, a scorer and a shape"] = partial(
    chatting, scorer=Scorer(length), scorer_weight=0.5, shape=halved
)
for limit, value in {
    "turns": 2,
    "tokens": 150,
    "turn_tokens": 20,
    "context": 800,
    "observation_tokens": 24,
}.items():
    KINDS[f"agent, the limit {limit}"] = partial(chatting, limits=Limits(**{limit: value}))
KINDS["agent, the policy is out"] = partial(chatting, error=Unavailable("it is out"))
KINDS["agent, a refused request"] = partial(served, partial(through_chat_completions, n=2))
KINDS["agent, no request"] = partial(served, idle)
KINDS["agent, a bug"] = partial(served, crashing, faults=SKIP)


@cache
def recorded():
    lines = gzip.decompress(RECORDINGS.read_bytes()).splitlines()
    return {line.pop("kind"): line for line in map(json.loads, lines)}


def test_each_recording_has_its_kind():
    assert recorded().keys() == KINDS.keys()


@pytest.mark.parametrize("name", KINDS)
async def test_an_episode_is_reproduced_id_for_id(name):
    played, stored = await KINDS[name](), recorded()[name]
    # One at a time first, so that a failure names the field.
    for episode, stored_episode in zip(played["episodes"], stored["episodes"], strict=True):
        assert episode == stored_episode
    assert played == stored


async def record(names):
    kinds = {name: await KINDS[name]() for name in names or KINDS}
    lines = (json.dumps({"kind": name, **(kinds.get(name) or recorded()[name])}) + "\n" for name in KINDS)
    RECORDINGS.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


if __name__ == "__main__":
    asyncio.run(record(sys.argv[1:]))
