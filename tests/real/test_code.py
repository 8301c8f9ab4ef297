import pytest

from rollgym import Engine, Limits, make_env
from rollgym.analysis.audit.checks import Audit
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.policies.hf.policy import load_model
from tests.real.forced import Forced
from tests.support import SMOL

pytestmark = pytest.mark.real
ADD = "print(sum(map(int, input().split())))"
ROW = {
    "problem": "Print the sum of two numbers.\nInput\n1 2\nOutput\n3",
    "tests": {"inputs": ["1 2\n", "7000 700\n"], "outputs": ["3\n", "7700\n"]},
}
TOOL_TURNS = ["<python>print(6 * 7)</python>junk", f"<test>{ADD}</test>junk"]


async def play(server, tokenizer, turns):
    env, limits = make_env("code", multi_turn=True), Limits(turns=3, turn_tokens=40)
    async with Engine(Forced(server.url, tokenizer, turns), env, limits=limits) as engine:
        return await engine.run(Code.task_from_row(ROW, 0))


async def test_an_episode_that_runs_tests_and_submits_passes_the_audit(sglang, smol):
    record = await play(sglang, smol, [*TOOL_TURNS, fenced(ADD)])
    first, ran, _, tested, _ = (segment.text for segment in record.segments)
    assert first.endswith("</python>") and "42" in ran and "Passed 1 of 1" in tested
    assert (record.status, record.reward) == ("completed", 1) and Audit(smol).check(record) is None


async def test_log_probs_after_two_results_are_the_models_own(sglang, smol):
    record = await play(sglang, smol, TOOL_TURNS)
    audit, free = Audit(smol, load_model(SMOL)), record.segments[4]
    assert audit.check(record) is None and audit.result.recomputed == free.end - free.start > 0
