import asyncio
import itertools
import math

import pytest

from rollgym import Engine, Generation, InputError, Policy, Reward, Task, ToolEnv, Unavailable, tool
from tests.support import TASK, search_env
from tests.support.replay import play


class Steady(Policy):
    """Answers "x", after waiting for `gate(request)`."""

    def __init__(self, gate=None):
        self.gate, self.seeds, self.busy, self.most_busy = gate, [], 0, 0

    async def start(self, tokenizer):
        self.ids = tokenizer.encode_text("<answer>x</answer>")
        return tokenizer

    async def generate(self, request):
        self.seeds.append(request.seed)
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        await (self.gate(request) if self.gate else asyncio.sleep(0))
        self.busy -= 1
        return Generation(self.ids, [-1.0] * len(self.ids), "stop")


def endless_tasks():
    return (Task(id=str(n), prompt="?", answer="x") for n in itertools.count())


async def test_a_stream_is_lazy_bounded_and_held_up_by_no_slow_episode(smol):
    policy = Steady(lambda request: asyncio.sleep(3600 if request.task[1] == "0" else 0))
    tasks = endless_tasks()
    async with Engine(policy, search_env(), tokenizer=smol, concurrency=4) as engine:
        stream = engine.stream(tasks, n=2)
        keys = {((episode := await anext(stream)).task_id, episode.sample) for _ in range(50)}
    assert len(keys) == 50 and policy.most_busy == 4 and int(next(tasks).id) <= 28


async def test_seeds_differ_between_samples_and_repeat_only_when_asked(smol):
    async def seeds(seed):
        async with Engine(policy := Steady(), search_env(), tokenizer=smol, seed=seed) as engine:
            assert [episode.sample for episode in await engine.group(TASK, 4)] == [0, 1, 2, 3]
        return set(policy.seeds)

    assert len(await seeds(1)) == 4 and await seeds(1) == await seeds(1)
    assert not await seeds(1) & await seeds(2) and not await seeds(None) & await seeds(None)


async def test_sustained_failure_stops_a_stream_and_scattered_failure_does_not(smol):
    async def flaky(request):
        if int(request.task[1]) % 2 or int(request.task[1]) >= 20:
            raise Unavailable("the server is gone")

    episodes = []
    async with Engine(Steady(flaky), search_env(), tokenizer=smol, concurrency=1, max_failures=3) as engine:
        with pytest.raises(Unavailable, match="3 failed episodes in a row: the server is gone"):
            async for episode in engine.stream(endless_tasks()):
                episodes.append((episode.status, episode.reward))
    assert episodes == [("completed", 1), ("failed", None)] * 10 + [("failed", None)] * 2


async def test_a_bug_in_a_tool_surfaces_with_its_task(smol):
    @tool
    def broken(text: str) -> str:
        return {}[text]

    class Broken(ToolEnv):
        tools = (broken,)

        async def grade(self, answer):
            return 0

    with pytest.raises(KeyError, match="while playing task demo/1"):
        await play(smol, "<broken>a</broken>", env=Broken)


@pytest.mark.parametrize(
    "reward", [lambda: math.nan, lambda: None, lambda: Reward(math.inf), lambda: Reward(1, {"f1": math.nan})]
)
async def test_a_reward_that_is_no_number_is_an_error_naming_the_task(smol, reward):
    class Careless(ToolEnv):
        async def grade(self, answer):
            return reward()

    with pytest.raises(InputError, match=r"task demo/1: .* not a finite number"):
        await play(smol, "4", env=Careless)


async def test_an_engine_must_be_opened():
    with pytest.raises(RuntimeError, match="async with"):
        await Engine(Steady(), search_env()).run(TASK)


async def test_a_row_in_place_of_a_task_is_explained(smol):
    async with Engine(Steady(), search_env(), tokenizer=smol) as engine:
        for call in (engine.run({"question": "?"}), anext(engine.stream([{"question": "?"}]))):
            with pytest.raises(InputError, match="read_tasks"):
                await call
