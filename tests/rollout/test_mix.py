import json

import pytest

from rollgym import Defaults, Engine, InputError, Limits, Sampling, Task, ToolEnv, make_env, tool
from rollgym.core.routing import BySource
from rollgym.policies.script import ScriptPolicy
from rollgym.trainers.outcome import statistics_of, step_metrics
from rollgym.trainers.player import Player
from rollgym.trainers.rows import to_task
from tests.support import mixed, shared, trainer_settings, write_rows
from tests.support.games import Dice


@tool
def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


class Doubling(ToolEnv):
    tools = (double,)

    @classmethod
    def defaults(cls, options):
        return Defaults(Limits(turns=5, tokens=900), temperature=0.25)

    async def grade(self, answer):
        return answer == "4"


class Talking(ToolEnv):
    async def grade(self, answer):
        return 0


def mix(**routes):
    return make_env("mix", routes=routes)


def without_time(episode):
    line = json.loads(episode.to_json())
    return line | {
        "environment": None,
        "seconds": 0,
        "segments": [part | {"seconds": 0} for part in line["segments"]],
    }


async def test_each_task_is_read_and_played_exactly_as_its_environment_alone_would(tmp_path, smol):
    routes, policy = mixed.routes(tmp_path), f"script:{mixed.script(tmp_path)}"
    spec = make_env("mix", routes=routes)
    tasks = list(spec.read_tasks(mixed.ROWS))
    async with Engine(policy, spec, tokenizer=smol, seed=1) as engine:
        episodes = [await engine.run(task) for task in tasks]
    assert [episode.environment for episode in episodes] == ["search-r1", "math", "Reverse", "Dice"]
    assert [episode.reward for episode in episodes[:3]] == [1, 1, 1]
    for route, row, task, episode in zip(routes.values(), mixed.ROWS, tasks, episodes, strict=True):
        alone = make_env(route["env"], **route.get("options", {}))
        assert list(alone.read_tasks([row])) == [task]
        async with Engine(policy, alone, tokenizer=smol, seed=1) as engine:
            assert without_time(await engine.run(task)) == without_time(episode)


async def test_a_routes_settings_outrank_the_engines_which_outrank_the_environments(qwen):
    spec = mix(
        own={"env": Doubling, "limits": {"turns": 2}, "calls": "tags"},
        shared={"env": Doubling},
        toolless={"env": Talking},
    )
    call = '<tool_call>{"name": "double", "arguments": {"number": 2}}</tool_call>'
    policy = ScriptPolicy([call] * 9)
    async with Engine(policy, spec, tokenizer=qwen, limits=Limits(turns=3), calls="hermes") as engine:
        own, common, toolless = [
            await engine.run(Task(id=1, source=source, prompt="Go"))
            for source in ("own", "shared", "toolless")
        ]
    assert (own.segments[0].tool_calls, own.tools) == ((), ())
    assert [segment.calls for segment in common.segments[1::2]] == [1, 1]
    assert [episode.segments[0].temperature for episode in (common, toolless)] == [0.25, 1.0]
    policy = ScriptPolicy(["<double>2</double>"] * 9)
    async with Engine(policy, spec, limits=Limits(turns=3), sampling=Sampling(temperature=0.5)) as engine:
        own = await engine.run(Task(id=1, source="own", prompt="Go"))
    assert [segment.temperature for segment in own.segments[::2]] == [0.5, 0.5]
    with pytest.raises(InputError, match="calls=hermes would apply to no route"):
        Engine(policy, mix(own={"env": Doubling, "calls": "tags"}, b={"env": Talking}), calls="hermes")
    with pytest.raises(InputError, match="route 'Talking': calls=auto needs an environment that lists tools"):
        Engine(policy, mix(a={"env": Talking, "calls": "auto"}))


def test_a_name_outranks_a_glob_and_two_globs_are_ambiguous():
    table = BySource({"*": "others", "gsm*": "start", "*8k": "end", "gsm8k": "name", "set[1]": "brackets"})
    picks = [table.pick(source) for source in ("gsm8k", "gsm-hard", "a/b8k", "GSM", "set[1]")]
    assert picks == ["name", "start", "end", "others", "brackets"]
    with pytest.raises(InputError, match=r"'gsm-8k' matches both the routes 'gsm\*' and '\*8k'"):
        table.pick("gsm-8k")


async def test_sources_with_equal_settings_share_one_open_environment():
    async with Engine(ScriptPolicy([]), mix(a={"env": Dice}, b={"env": Dice}, c={"env": Talking})) as engine:
        a, b, c = (engine.runner.routes.pick(source).pool for source in "abc")
    assert a is b is not c


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, "mix needs the option `routes`"),
        ({"a": "math"}, "route 'a': a route is a mapping"),
        ({"a": {}}, "route 'a': .*missing required field `env`"),
        ({"a": {"env": "math", "limit": {}}}, "route 'a': .*no option 'limit'. Did you mean limits"),
        ({"a": {"env": "math", "limits": {"turn": 1}}}, "route 'a': .*Did you mean turns"),
        ({"a": {"env": "math", "limits": 4}}, "route 'a': `limits` is a mapping"),
        ({"a": {"env": "math", "options": {"pyton": True}}}, "route 'a': math has no option 'pyton'"),
        ({"a": {"env": "maths"}}, "route 'a': no environment 'maths'"),
        ({"a": {"env": 3}}, "route 'a': `env` is an environment's name"),
        ({2024: {"env": "math"}}, "route 2024: .*put it in quotes"),
        ({"a": {"env": "mix", "options": {"routes": {"b": {"env": "math"}}}}}, "cannot be a mix"),
        ("missing.yaml", "missing.yaml"),
    ],
)
def test_a_wrong_route_is_refused_before_anything_opens(routes, message):
    with pytest.raises(InputError, match=message):
        Engine(ScriptPolicy([]), make_env("mix", routes=routes))


async def test_a_row_without_a_source_goes_by_its_file_and_one_without_a_route_is_an_error(tmp_path):
    spec = mix(sums={"env": "math"})
    row = {"question": "1 + 1?", "answer": "2"}
    [task] = spec.read_tasks(write_rows(tmp_path / "sums.jsonl", [row]))
    assert task.source == "sums"
    with pytest.raises(InputError, match=r"sums.jsonl, line 2: no route for the source 'nq'; .* 'sums'"):
        list(spec.read_tasks(write_rows(tmp_path / "sums.jsonl", [row, row | {"source": "nq"}])))
    stray = Task(id=1, source="nq", prompt="?")
    with pytest.raises(InputError, match="row 2: no route"):
        list(spec.read_tasks([task, stray]))
    async with Engine(ScriptPolicy([]), mix(talk={"env": Talking})) as engine:
        with pytest.raises(InputError, match="no route"):
            await engine.run(stray)


def test_generating_routes_take_turns_with_the_seeds():
    tasks = mix(a={"env": Dice}, b={"env": Dice}).read_tasks(limit=3)
    assert [task.label for task in tasks] == ["a/0", "b/0", "a/1"]
    with pytest.raises(InputError, match="route 'b': --tasks is required"):
        mix(a={"env": Dice}, b={"env": "math"}).read_tasks(limit=3)
    with pytest.raises(InputError, match="a glob names no source"):
        mix(**{"a*": {"env": Dice}}).read_tasks(limit=3)


async def test_a_trainer_caps_each_routes_own_limits_and_gets_metrics_for_each(tmp_path):
    routes = mixed.routes(tmp_path)
    routes["words"]["limits"] = {"tokens": 4}
    routes["*gsm8k"]["limits"] = {"tokens": 50}
    config = trainer_settings({"env": "mix", "options": {"routes": routes}, "limits": {"tokens": 2}})
    player = await Player(*config, ScriptPolicy(mixed.script(tmp_path)), "bytes").open()
    try:
        rows = [*mixed.ROWS[1:3], {"data_source": "dice", "prompt": [{"role": "user", "content": "7"}]}]
        tasks = [to_task(player.task_maker, row, "verl") for row in rows]
        episodes = [await player.play(task, limits=Limits(tokens=20)) for task in tasks]
        with pytest.raises(InputError, match=r"no route for the source 'verl'.* The trainer passed"):
            to_task(player.task_maker, {"question": "?"}, "verl")
    finally:
        await player.close()
    assert [len(episode.response_ids) for episode in episodes] == [11, 4, 2]
    assert tasks[2].label == "dice/7"
    logged = step_metrics([statistics_of(episode, "g") for episode in episodes[:2]])
    assert logged["rollgym/reward"] == 0.5
    assert (logged["rollgym/math/reward"], logged["rollgym/Reverse/reward"]) == (1, 0)
    assert logged["rollgym/Reverse/letters"] == 8
    assert "rollgym/math/letters" not in logged


def test_public_files_give_the_same_tasks_in_a_mix_as_alone():
    files = {
        "nq": ("search-r1", "search/searchr1_nq_test.parquet"),
        "gsm8k*": ("math", "math/gsm8k_test.jsonl.gz"),
        "HumanEval": ("code", "code/HumanEval.jsonl.gz"),
    }
    spec = mix(**{source: {"env": env} for source, (env, _) in files.items()})
    for env, name in files.values():
        path = shared(f"data/{name}")
        assert list(spec.read_tasks(path, limit=100)) == list(make_env(env).read_tasks(path, limit=100))
