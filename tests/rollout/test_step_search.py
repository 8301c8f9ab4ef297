import asyncio
import random

import pytest

from rollgym import Engine, Env, Generation, InputError, Limits, Policy, Scorer, Task, Unavailable, make_env
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.hf.policy import load_model
from tests.support import read_run, write_rows
from tests.support.replay import Replay

TASK = Task(id="1", prompt="Count.", answer="1")


class Digits(Policy):
    """Writes four random digits as steps, runs on past every stop, and answers with the last digit."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        draws = random.Random(request.seed)
        written = self.tokenizer.decode(request.ids).rpartition("assistant\n")[2]
        text = "".join(f"{draws.choice('019')}\n\n" for _ in range(4 - written.count("\n\n")))
        ids = [
            *self.tokenizer.encode_text(f"{text}\\boxed{{{(written + text).split()[-1]}}}"),
            self.tokenizer.eos_id,
        ]
        return Generation(ids, [-1.0] * len(ids), "eos")


def nines(transcript):
    return sum(step == "9" for step in transcript.steps)


async def test_the_search_follows_the_scorer_where_sampling_would_not():
    async with Engine(
        Digits(), "math", tokenizer="bytes", scorer=Scorer(nines), scorer_weight=0, seed=0
    ) as engine:
        found = await engine.beam(TASK, 3, 4)
        sampled = await engine.best_of(TASK, 12)
        assert all(Audit(engine.tokenizer).check(episode) is None for episode in found)
    async with Engine(Digits(), "math", tokenizer="bytes", scorer=Scorer(nines), seed=0) as engine:
        again = await engine.beam(TASK, 3, 4)
    assert found[0].text == "9\n\n" * 4 + "\\boxed{9}<|im_end|>" and sampled.metrics["scorer"] < 4
    assert [e.text for e in found] == [e.text for e in again] and len({e.text for e in found}) == 3
    assert [(e.sample, e.status, e.reward) for e in found[:1]] == [(0, "completed", 0)]
    assert [segment.finish for segment in found[0].segments] == ["step"] * 4 + ["eos"]
    assert found[0].metrics["search_tokens"] > 12 * 3 * 4


async def test_a_real_models_search_passes_the_audit_with_its_log_probs(tiny_model):
    settings = {
        "scorer": Scorer(lambda t: len(set(t.response))),
        "step_separator": "\ufffd",
        "limits": Limits(tokens=24),
    }
    async with Engine(f"hf:{tiny_model}", "math", seed=1, **settings) as engine:
        found = await engine.beam(TASK, 2, 2)
        audit = Audit(engine.tokenizer, load_model(tiny_model))
    assert [audit.check(episode) for episode in found] == [None, None]
    assert audit.result.recomputed == audit.result.sampled > 0 and len(found[0].segments) > 2


def test_the_command_line_searches_through_tool_calls(cli, tmp_path):
    (tmp_path / "rm.py").write_text("def steps(transcript): return [1.0] * len(transcript.steps)")
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "2+2?", "answer": 4}])
    script = write_rows(tmp_path / "script.jsonl", [{"response": ["<python>2+2</python>", "\\boxed{4}"]}])
    command = [
        "run",
        "math",
        "--tasks",
        tasks,
        "--policy",
        f"script:{script}",
        "--out",
        tmp_path / "run",
        "--set",
        "python=true",
    ]
    assert cli(*command, "--scorer", f"{tmp_path}/rm.py:steps", "--step-beam", 2, "--expand", 1)[0] == 0
    [episode] = read_run(tmp_path / "run")
    assert episode["metrics"]["env_reward"] == 1 and "search_tokens" in episode["metrics"]
    assert cli("audit", tmp_path / "run")[0] == 0
    assert "scorer was" in cli(*command)[2]


async def test_an_outage_in_any_branch_fails_the_search():
    def out(transcript):
        if "0" in transcript.steps:
            raise Unavailable("out")
        return 1

    async with Engine(Digits(), "math", tokenizer="bytes", scorer=Scorer(out), seed=0) as engine:
        assert [(episode.status, episode.reason) for episode in await engine.beam(TASK, 3)] == [
            ("failed", "out")
        ]


async def test_an_error_in_one_branch_ends_the_others_before_it_is_raised():
    running = []

    async def broken(transcript):
        if running:
            raise ValueError("broken")
        running.append(transcript)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            running.clear()

    async with Engine(Digits(), "math", tokenizer="bytes", scorer=Scorer(broken)) as engine:
        with pytest.raises(ValueError, match="broken"):
            await engine.beam(TASK, 1, 2)
        assert running == []


def test_a_search_that_cannot_work_is_refused_up_front():
    class Stateless(Env):
        areset = astep = agrade = None

    with pytest.raises(InputError, match="no effect without `scorer`"):
        Engine(Digits(), "math", step_beam=2)
    with pytest.raises(InputError, match="needs snapshot"):
        Engine(Digits(), make_env(Stateless), scorer=Scorer(nines), step_beam=2)


async def test_best_of_votes_over_equivalent_answers(smol):
    replies = ["\\boxed{3}", "\\boxed{0.5} a", "no answer", "no answer", "no answer", "\\boxed{\\frac12} b"]
    scorer = Scorer(lambda t: {"3}": 0.7, " a": 0.3, " b": 0.5, "er": 0.9}[t.response[-2:]])
    for rule, expected in [("best", 2), ("majority", 1), ("weighted", 5)]:
        async with Engine(Replay(*replies), "math", tokenizer=smol, scorer=scorer, concurrency=1) as engine:
            assert (await engine.best_of(TASK, 6, rule)).sample == expected
