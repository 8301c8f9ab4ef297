import asyncio

import pytest
from msgspec.structs import replace

from rollgym import Engine, Limits, Run, Sampling, SearchR1, SGLangPolicy, make_env
from tests.real.processes import ADMIN_KEY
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


class Interrupted(SGLangPolicy):
    """Has the server abort each turn once, as it does when it loads new weights."""

    aborts = 0
    _resuming = False

    async def generate(self, request):
        generating = asyncio.create_task(super().generate(request))
        while not (self._resuming or generating.done()):
            await asyncio.wait([generating], timeout=0.15)
            self.abort(request.key)
        generation = await generating
        self._resuming = generation.finish == "abort"
        self.aborts += self._resuming
        return generation


@pytest.mark.parametrize("strategy", ["drop_results", "summarize"])
def test_a_search_that_outgrows_its_context_passes_the_audit_across_aborts(cli, sglang, tmp_path, strategy):
    env, policy = make_env(Thorough, retriever=CORPUS), Interrupted(sglang.url, api_key=ADMIN_KEY)
    limits = Limits(turns=6, turn_tokens=20, context=640, when_full=strategy)
    engine = Engine(policy, env, limits=limits, sampling=Sampling(temperature=0.7))
    [episode] = asyncio.run(Run.play(engine, [TASK], tmp_path)).trajectories()
    assert episode.reason == "turns" and {one.cause for one in episode.later_sequences} == {strategy}
    status, out, err = cli("audit", tmp_path, "--model", SMOL)
    assert policy.aborts and status == 0 and f"{episode.sampled_tokens} recomputed" in out, out + err
