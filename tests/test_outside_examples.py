"""The examples that play other libraries' environments, and the traps that they avoid."""

import asyncio
import json
import random
import re
import runpy
from contextlib import nullcontext
from itertools import cycle, islice

import pytest

from rollgym import Engine, InputError, Limits, make_env
from rollgym.envs.episode.written import grade_response
from rollgym.policies.script import ScriptPolicy
from tests.support import ROOT, write_rows

REASONING = f"{ROOT}/examples/11_reasoning_gym.py:Reasoning"
TILES = f"{ROOT}/examples/12_textarena.py:Tiles"
MOVES = [f"<action>[{move}]</action>" for move in islice(cycle(["Left", "Down", "Right", "Up"]), 60)]
# Each answer costs a process in the sandbox.
slow = pytest.mark.real


class Yielding(ScriptPolicy):
    """Lets the other episodes have a turn, as a server's delay would."""

    async def generate(self, request):
        await asyncio.sleep(0)
        return await super().generate(request)


def printed_by(example, capsys):
    """Its main part runs `check_env`."""
    runpy.run_path(example.rpartition(":")[0], run_name="__main__")
    return capsys.readouterr().out


@slow
def test_reasoning_passes_its_checks_and_probe_shows_what_partial_credit_pays_for(cli, capsys):
    assert printed_by(REASONING, capsys).endswith("reward: 1.0\n")
    probe = "probe", REASONING, "--limit", 1
    assert cli(*probe)[0] == 0
    status, out, _ = cli(*probe, "--set", "partial_credit=true", "--json")
    [finding] = json.loads(out)["findings"]
    assert status == 1 and max(finding["junk"].values()) == 0.05


@slow
async def test_no_answer_is_evaluated_outside_the_sandbox(tmp_path):
    spec, marker = make_env(REASONING, generator="spiral_matrix", partial_credit=True), tmp_path / "marker"
    [task] = spec.read_tasks(limit=1)
    code, listed = f"open({str(marker)!r}, 'w')", f"[{task.answer.replace(' ', ', ')}]"
    async with spec.open() as pool:
        refused = await grade_response(pool.new(), task, f"<answer>{code}</answer>")
        unfiltered = await pool.resources.run(task.extra["entry"], code)
        evaluated = await grade_response(pool.new(), task, f"<answer>{listed}</answer>")
    assert (refused.value, refused.notes) == (0, {"scorer": "the answer is no formula"})
    assert unfiltered.status == "ok" and not marker.exists()
    assert evaluated.value == 0.1


@slow
async def test_a_scorer_that_uses_sympy_works_in_the_sandbox():
    spec = make_env(REASONING, generator="intermediate_integration")
    [task] = spec.read_tasks(limit=1)
    async with spec.open() as pool:
        reward = await grade_response(pool.new(), task, f"<answer>{task.answer} + 1</answer>")
    assert "sin(x)" in task.answer and reward.value == 1


@slow
def test_an_unknown_generator_is_named():
    with pytest.raises(InputError, match="cannot make 'countup'"):
        list(make_env(REASONING, generator="countup").read_tasks(limit=1))


def test_tiles_passes_its_checks(cli, capsys):
    assert "You are playing 2048" in printed_by(TILES, capsys)
    assert cli("probe", TILES, "--limit", 3)[0] == 0


async def test_episodes_of_tiles_do_not_disturb_each_other(tmp_path, monkeypatch):
    script, spec = write_rows(tmp_path / "s.jsonl", [{"response": MOVES}]), make_env(TILES)

    async def boards(concurrency):
        async with Engine(Yielding(script), spec, concurrency=concurrency, limits=Limits(turns=8)) as engine:
            return sorted([(e.task_id, e.text) async for e in engine.stream(spec.read_tasks(limit=2), n=2)])

    before = random.getstate()
    together = await boards(4)
    assert together == await boards(1) and len(set(together)) == 2
    assert random.getstate() == before
    monkeypatch.setattr(spec.env_class, "own_random", lambda self: nullcontext())
    assert await boards(4) != together


async def test_a_won_game_of_tiles_earns_the_full_reward():
    spec = make_env(TILES)
    async with spec.open() as pool:
        rewards = [await grade_response(pool.new(), task, MOVES) for task in spec.read_tasks(limit=3)]
    assert max(reward.value for reward in rewards) == 1


def test_the_index_lists_every_numbered_example_in_order():
    listed = re.findall(
        r"^\| \d+ \| \[.*?\]\((.*?)\)", (ROOT / "examples/README.md").read_text("utf-8"), re.M
    )
    assert listed == sorted(path.name for path in (ROOT / "examples").glob("[0-9]*.py"))


@pytest.mark.real  # OpenAI's client takes seconds to import
@pytest.mark.parametrize(
    ("moves", "turns", "rewards"), [("03142", 9, [1, -1]), ("031465", 9, [-1, 1]), ("0314", 3, [0, -1])]
)
async def test_each_side_of_the_self_play_example_is_paid_its_own_result(moves, turns, rewards, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    env = make_env(f"{ROOT}/examples/15_self_play.py:TicTacToe")
    async with Engine(
        ScriptPolicy([f"[{move}]" for move in moves]), env, limits=Limits(turns=turns)
    ) as engine:
        episode = await engine.run(next(iter(env.read_tasks(limit=1))))
    assert [sequence.role for sequence in episode.sequences] == ["first", "second"]
    assert [episode.role_rewards[role] for role in ("first", "second")] == rewards
