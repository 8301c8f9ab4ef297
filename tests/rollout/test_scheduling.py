"""The scheduler, against simulated servers on a simulated clock. No test here depends on real time."""

import asyncio
import random
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import count

import aiohttp
import openai
import pytest

from benchmarks.cache_loads import LOADS, TIGHT, Load, environment, play, tasks_of, words
from rollgym import AgentEnv, Engine, Faults, InputError, Limits, Task, Trajectory
from rollgym.analysis.audit.checks import Audit
from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.tools.workspace import Workspace
from tests.support.simulation import SimulatedPolicy, SimulatedServer, Speed, simulate

CPU = Speed(prefill_token=0.003, step=0.07, step_per_request=0.004)
#: A quarter of `TIGHT`'s tokens, so that tests are quick.
SMALL = Load(turns=(8,) * 20, prompt_words=10, reply_tokens=2, result_words=22)
SMALL_CACHE = 1100


class Outcome:
    def __init__(self, servers, seconds, episodes):
        self.servers, self.seconds, self.episodes = servers, seconds, episodes
        self.prefilled = sum(server.prefilled for server in servers)
        self.paused = sum(episode.seconds["paused"] for episode in episodes)


def in_time(coroutine):
    """Timers never run out, so a deadlock shows as a day that passes."""
    return simulate(asyncio.wait_for(coroutine, 86_400))


@pytest.fixture
def run(smol):
    def run(load=SMALL, cache=SMALL_CACHE, servers=1, policy=SimulatedPolicy, speed=CPU, **settings):
        servers = [SimulatedServer(cache, speed) for _ in range(servers)]
        played = play(load, lambda: policy(servers), tokenizer=smol, seed=1, **settings)
        return Outcome(servers, *in_time(played))

    return run


def as_sampled(episodes):
    return sorted(
        (one.key, one.status, one.reward, one.prompt_ids, one.response_ids, one.logprobs, one.loss_mask)
        for one in episodes
    )


def telling(*what):
    return lambda servers: SimulatedPolicy(servers, tells=what)


@pytest.mark.parametrize("seed", range(16))
def test_any_load_ends_with_the_same_trajectories_as_without_pauses(run, smol, seed):
    draws = random.Random(seed)
    load = Load(
        turns=tuple(draws.randint(1, 9) for _ in range(draws.randint(5, 8))),
        group=draws.choice([2, 3]),
        clients=draws.choice([1, 1, 2]),
        prompt_words=draws.choice([1, 20, 60]),
        reply_tokens=draws.randint(1, 4),
        result_words=draws.choice([20, 40]),
        tool_seconds=draws.choice([None, (0.01, 0.3), (0.01, 100)]),
        max_turns=draws.choice([None, 64]),
    )
    # The smallest cache holds little more than the longest episode.
    longest = 40 + load.prompt_words + max(load.turns) * (load.reply_tokens + load.result_words)
    setting = {"cache": int(longest * draws.uniform(1, 1.5)), "servers": draws.choice([1, 2])}
    policy = draws.choice([telling("size", "cached"), telling("size")])
    scheduled, free = (run(load, **setting, policy=policy, schedule=how) for how in ("cache", "none"))
    assert scheduled.paused > 0 == free.paused
    assert len(scheduled.episodes) == len(load.turns) * load.group * load.clients
    assert as_sampled(scheduled.episodes) == as_sampled(free.episodes)
    assert not any(map(Audit(smol).check, scheduled.episodes))


@pytest.mark.parametrize("max_turns", [8, 64])
def test_contexts_of_four_times_the_cache_are_prefilled_little_more_than_once(run, max_turns):
    load = replace(TIGHT, max_turns=max_turns)
    best, ours = run(load, 4096, concurrency=5, schedule="none"), run(load, 4096)
    assert ours.prefilled < 1.25 * best.prefilled and ours.seconds < 1.15 * best.seconds


def test_without_the_scheduler_they_are_prefilled_many_times(run):
    assert run(schedule="none").prefilled > 3 * run().prefilled


def test_varied_lengths_with_slow_tools_are_quicker_than_under_any_fixed_setting(run):
    load = replace(LOADS["varied"], prompt_words=1, reply_tokens=2, result_words=22)
    speed = CPU._replace(prefill_token=0.012, step=0.3)
    fixed = [run(load, speed=speed, concurrency=count, schedule="none").seconds for count in (4, 5, 6, 8, 32)]
    assert run(load, speed=speed).seconds < min(fixed)


@pytest.mark.parametrize("max_turns", [8, 64])
def test_nothing_is_paused_while_everything_fits(run, max_turns):
    assert run(replace(TIGHT, max_turns=max_turns), 16_384).paused == 0


def test_episodes_of_one_turn_are_left_to_the_server(run):
    assert run(Load(turns=(1,) * 20, prompt_words=10, reply_tokens=200)).paused == 0


def test_a_groups_prompt_counts_once(run):
    load = Load(turns=(4,), group=16, prompt_words=600, reply_tokens=1, result_words=4)
    assert run(load).paused == 0 < run(replace(load, turns=(4,) * 16, group=1)).paused


def test_a_prefix_that_all_tasks_share_counts_once(smol):
    load, servers = Load(turns=(4,) * 8, reply_tokens=1, result_words=4), [SimulatedServer(2000, CPU)]
    prefix = words(800, random.Random(0))
    tasks = [Task(id=str(n), prompt=f"{prefix} {n}", extra={"turns": 4}) for n in range(8)]

    async def main():
        async with Engine(SimulatedPolicy(servers), environment(load), tokenizer=smol) as engine:
            return [episode.seconds["paused"] async for episode in engine.stream(tasks)]

    assert in_time(main()) == [0] * 8


def test_groups_finish_whole_and_in_their_order(run):
    finished = [episode.task_id for episode in run(replace(SMALL, turns=(8,) * 6, group=4)).episodes]
    places = {task: [at for at, one in enumerate(finished) if one == task] for task in sorted(set(finished))}
    assert [max(own) for own in places.values()] == sorted(max(own) for own in places.values())
    assert max(places["0-0"]) == 3 and all(max(own) - min(own) < 8 for own in places.values())


def test_a_group_is_on_one_server_unless_others_would_stand_idle(run):
    def homes(tasks):
        seen = defaultdict(set)

        class Noting(SimulatedPolicy):
            async def generate(self, request):
                generation = await super().generate(request)
                seen[request.task].add(id(self._fleet._homes[request.key]))
                return generation

        run(replace(SMALL, turns=(2,) * tasks, group=4), 10_000, servers=4, policy=Noting)
        return list(map(len, seen.values()))

    assert homes(8) == [1] * 8 and homes(1) == [4]


def test_concurrency_stays_a_ceiling(run):
    assert run(cache=10**6, concurrency=2).seconds == run(cache=10**6, concurrency=2, schedule="none").seconds


def test_episodes_that_wait_long_on_tools_do_not_leave_the_server_idle(run):
    load = replace(SMALL, tool_seconds=(60, 60))
    assert run(load).seconds < 1.05 * run(load, schedule="none").seconds


def test_a_slow_grade_holds_no_room(run, monkeypatch):
    def slow_to_grade(load):
        class Slow(environment(load)):
            async def agrade(self, actions):
                return await asyncio.sleep(20, 1.0)

        return Slow

    quick = run()
    monkeypatch.setattr("benchmarks.cache_loads.environment", slow_to_grade)
    assert run().seconds == pytest.approx(quick.seconds + 20, rel=0.02)


def test_two_clients_find_their_shares_from_the_misses(run):
    load = replace(SMALL, turns=(8,) * 30, clients=2)
    best = run(load, concurrency=2, schedule="none").prefilled
    assert run(load).prefilled < 1.5 * best < 0.7 * run(load, policy=telling("size")).prefilled


def test_clients_that_know_their_number_need_no_misses(run, monkeypatch):
    monkeypatch.setattr(Engine, "clients", property(lambda _: 2, lambda *_: None), raising=False)
    load = replace(SMALL, clients=2)
    best = run(load, concurrency=2, schedule="none").prefilled
    assert run(load, policy=telling("size")).prefilled < 1.25 * best


def test_a_size_that_is_not_told_is_learned_from_the_misses(run, caplog):
    load = replace(SMALL, turns=(8,) * 40)
    assert run(load, policy=telling("cached")).prefilled < 0.5 * run(load, schedule="none").prefilled
    assert caplog.text.count("does not tell the size of its KV cache") == 1


def test_a_shared_prompt_does_not_pass_for_speed_where_hits_are_not_told(run):
    load = Load(turns=(8,), group=40, prompt_words=600, reply_tokens=1, result_words=22, tool_seconds=(1, 1))
    assert (
        run(load, 2000, policy=telling("size")).prefilled < 0.6 * run(load, 2000, schedule="none").prefilled
    )


def test_a_server_that_tells_nothing_is_used_as_without_the_scheduler_and_the_log_says_so(run, caplog):
    silent, free = run(policy=telling()), run(schedule="none")
    assert (silent.paused, silent.seconds, silent.prefilled) == (0, free.seconds, free.prefilled)
    assert caplog.text.count("does not tell the size of its KV cache") == 1


def test_misses_that_no_pause_can_cure_cost_little(run):
    def round_robin(servers):
        turn = count()
        return SimulatedPolicy(servers, route=lambda key: servers[next(turn) % 3])

    settings = {"cache": 4000, "servers": 3, "policy": round_robin, "concurrency": 20}
    load = replace(SMALL, turns=(8,) * 100)
    assert run(load, **settings).seconds < 1.2 * run(load, **settings, schedule="none").seconds


def test_episodes_leave_a_routers_worker_that_is_too_full(run):
    def crowding(servers):
        spread = count()
        route = cache(lambda key: servers[next(spread) % 4 if key[1] else 0])
        return SimulatedPolicy(servers, route=route)

    ours, free = (run(servers=4, policy=crowding, schedule=how) for how in ("cache", "none"))
    assert all(server.prefilled for server in ours.servers) and ours.seconds < 0.7 * free.seconds


def test_new_weights_empty_the_cache_without_shrinking_the_share(run):
    class Updating(SimulatedPolicy):
        requests = count(1)

        async def generate(self, request):
            if (number := next(self.requests)) % 20 == 1:
                self.servers[0].cache.shrink_to(0)
                self.servers[0].version = str(number)
            return await super().generate(request)

    assert run(cache=5000, policy=Updating).paused == 0


def test_a_router_that_gains_workers_is_asked_again(run):
    class Growing(SimulatedPolicy):
        asked = count()

        async def cache_sizes(self):
            return [100_000 if next(self.asked) else 300]

    load = replace(SMALL, turns=(8,) * 200)
    assert 60 < max(one.seconds["paused"] for one in run(load, 100_000, policy=Growing).episodes) < 62


def test_a_long_prompt_is_not_overtaken_by_short_ones_that_keep_coming(smol):
    load, servers = replace(SMALL, turns=(8,) * 60), [SimulatedServer(SMALL_CACHE, CPU)]
    tasks = list(tasks_of(load, 0))
    tasks[10] = Task(id="long", prompt=words(800, random.Random(0)), extra={"turns": 8})

    async def main():
        async with Engine(SimulatedPolicy(servers), environment(load), tokenizer=smol) as engine:
            return [episode.task_id async for episode in engine.stream(tasks)]

    assert in_time(main()).index("long") < 15


def test_episodes_that_wait_for_each_other_do_not_deadlock(run, monkeypatch):
    def in_step(load):
        barrier = asyncio.Barrier(len(load.turns))

        class InStep(environment(load)):
            async def astep(self, action):
                await barrier.wait()
                return await super().astep(action)

        return InStep

    monkeypatch.setattr("benchmarks.cache_loads.environment", in_step)
    assert run().paused > 0


def test_paused_time_counts_against_no_limit(run):
    load = replace(SMALL, turns=(8,) * 40)
    outcome = run(load, limits=Limits(deadline=10), faults=Faults(episode_seconds=10))
    assert max(episode.seconds["paused"] for episode in outcome.episodes) > 20


def test_paused_time_does_not_use_up_a_tasks_own_time():
    async def main():
        stopwatch = Stopwatch()
        workspace = Workspace(None, None, stopwatch.now)
        workspace.end_after(10)
        with stopwatch.during("paused"):
            await asyncio.sleep(100)
        await asyncio.sleep(3)
        return workspace.seconds_left

    assert simulate(main()) == pytest.approx(7)


def test_an_abort_ends_a_pause_at_once_and_the_episode_goes_on_unchanged(run, smol):
    def resumable(load):
        class Resumable(environment(load)):
            def snapshot(self):
                return self.left, self.draws.getstate()[1]

            async def arestore(self, task, state):
                self.left, self.draws = state[0], random.Random()
                self.draws.setstate((3, tuple(state[1]), None))

        return Resumable

    async def main():
        now, tasks = asyncio.get_running_loop().time, list(tasks_of(SMALL, 0))
        policy = SimulatedPolicy([SimulatedServer(SMALL_CACHE, CPU)])
        async with Engine(policy, resumable(SMALL), tokenizer=smol, seed=1) as engine:
            parts = await asyncio.gather(
                *(engine.run(task, should_abort=lambda: now() > 3) for task in tasks)
            )
            assert now() < 4 and sum(part.seconds["paused"] > 1 for part in parts) > 10
            stored = (Trajectory.from_json(part.to_json()) for part in parts)
            return await asyncio.gather(*map(lambda task, part: engine.run(task, resume=part), tasks, stored))

    assert as_sampled(in_time(main())) == as_sampled(run(schedule="none").episodes)


async def by_openai(endpoint, messages, timeout):
    async with openai.AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key, max_retries=0) as client:
        reply = await client.chat.completions.create(
            model="m", messages=messages, max_tokens=2, timeout=timeout
        )
    return reply.choices[0].message.content


def by_aiohttp(*, tells_timeout):
    async def ask(endpoint, messages, timeout):
        headers = {"Authorization": f"Bearer {endpoint.key}"}
        headers |= {"X-Stainless-Timeout": str(timeout)} if tells_timeout else {}
        body, limit = {"messages": messages, "max_tokens": 2}, aiohttp.ClientTimeout(total=timeout)
        url = f"{endpoint.url}/chat/completions"
        async with aiohttp.request("POST", url, json=body, headers=headers, timeout=limit) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    return ask


def play_agents(smol, ask, agents, cache, timeout, sizes=(20,) * 8, **settings):
    class Agent(AgentEnv):
        async def solve(self, task, endpoint):
            draws, messages = random.Random(task.id), []
            for size in sizes:
                messages.append({"role": "user", "content": words(size, draws).strip()})
                messages.append({"role": "assistant", "content": await ask(endpoint, messages, timeout)})
            return 1.0

    async def main():
        async with Engine(SimulatedPolicy(servers), Agent, tokenizer=smol, seed=1, **settings) as engine:
            return [one async for one in engine.stream(Task(id=str(n), prompt="Go.") for n in range(agents))]

    servers = [SimulatedServer(cache, CPU)]
    outcome = Outcome(servers, None, in_time(main()))
    assert [(one.status, one.reward) for one in outcome.episodes] == [("completed", 1)] * agents
    return outcome


def test_agents_wait_for_room_before_they_start_so_that_no_client_times_out(smol):
    ask = by_aiohttp(tells_timeout=False)
    ours, free = play_agents(smol, ask, 12, 900, 3), play_agents(smol, ask, 12, 900, 600, schedule="none")
    assert max(episode.seconds["paused"] for episode in ours.episodes) > 3
    assert ours.prefilled < 0.5 * free.prefilled and as_sampled(ours.episodes) == as_sampled(free.episodes)


@pytest.mark.parametrize(("tells_timeout", "longest"), [(True, 2), (False, 0)])
def test_an_agent_that_outgrows_the_forecast_is_paused_only_within_its_clients_patience(
    smol, monkeypatch, tells_timeout, longest
):
    pauses, end = [], Stopwatch.end

    def noting(self, phase, **others):
        if phase == "paused" and self._spent["model"]:
            pauses.append(asyncio.get_running_loop().time() - self._since)
        end(self, phase, **others)

    monkeypatch.setattr(Stopwatch, "end", noting)
    play_agents(smol, by_aiohttp(tells_timeout=tells_timeout), 4, 900, 8, sizes=(1, 1, 1, *[70] * 7))
    assert max(pauses, default=0) == pytest.approx(longest)


def test_openais_client_tells_its_timeout(smol, monkeypatch):
    told = []
    monkeypatch.setattr(
        "rollgym.rollout.gateway.context._longest_pause", lambda asked: told.append(asked.timeout) or 0
    )
    play_agents(smol, by_openai, 1, 900, 7000, sizes=(1,))
    assert told == [7000]


@pytest.mark.parametrize("value", ["off", False])
def test_a_wrong_schedule_is_refused_with_the_right_ones(value):
    with pytest.raises(InputError, match=r"`schedule`.* one of cache, none"):
        Engine(SimulatedPolicy([]), environment(SMALL), schedule=value)
