import pytest
from msgspec.structs import replace

from rollgym import Engine, Limits, Sampling, SearchR1, SGLangPolicy, Trajectory, make_env
from tests.support import CORPUS, SMOL, TASK

pytestmark = pytest.mark.real


class Thorough(SearchR1):
    """Takes each turn for a search, since a small model would answer before its context is full."""

    async def astep(self, action):
        search = replace(action, text="<search>the capital of Vessany</search>", finish="tag")
        return _brief(await super().astep(search))

    async def areset(self, task, *, seed=None):
        return _brief(await super().areset(task, seed=seed))


def _brief(observation):
    return replace(observation, turn=replace(observation.turn, max_tokens=12))


class Interrupting(SGLangPolicy):
    """Asks for an abort during each new turn."""

    resuming = stopping = False

    async def generate(self, request):
        self.stopping, self.resuming = not self.resuming, False
        return await super().generate(request)


@pytest.mark.parametrize("strategy", ["drop_results", "summarize"])
async def test_a_search_that_outgrows_its_context_passes_the_audit_across_aborts(
    cli, sglang, tmp_path, strategy
):
    env, policy = make_env(Thorough, retriever=CORPUS), Interrupting(sglang.url)
    limits = Limits(turns=6, turn_tokens=20, context=640, when_full=strategy)
    short = Sampling(temperature=0.7, extra={"min_new_tokens": 6})
    episode = None
    async with Engine(policy, env, limits=limits, sampling=short) as engine:
        while episode is None or episode.status == "aborted":
            policy.resuming, policy.stopping = episode is not None, False
            saved = episode and Trajectory.from_json(episode.to_json())
            episode = await engine.run(TASK, resume=saved, should_abort=lambda: policy.stopping)
    assert episode.reason == "turns" and {one.cause for one in episode.later_sequences} == {strategy}
    assert any(segment.origin == "policy" and segment.finish == "abort" for segment in episode.all_segments)
    (tmp_path / "episodes.jsonl").write_text(episode.to_json())
    status, out, err = cli("audit", tmp_path / "episodes.jsonl", "--model", SMOL)
    assert status == 0 and f"{episode.sampled_tokens} recomputed" in out, out + err
