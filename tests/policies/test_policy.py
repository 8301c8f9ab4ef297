"""The policy in `Policy`'s docstring runs, and so does what the docstrings promise to one like it."""

import inspect
import math
import re
import runpy
import textwrap

import pytest

from rollgym import Engine, Generation, InputError, Limits, Policy, Refused, ServerError, Task, Unavailable

EXAMPLE = textwrap.dedent(re.search(r"\n\n((?: {4}.*\n+)+)", inspect.getdoc(Policy))[1])
TASK = Task(id="sum", prompt="What is 2 + 3?", answer="5")


@pytest.fixture
def example_file(tmp_path):
    (file := tmp_path / "uniform.py").write_text(EXAMPLE)
    return file


@pytest.fixture
def uniform(example_file):
    return runpy.run_path(example_file)["Uniform"]


async def play(policy, n=1):
    async with Engine(policy, "math", tokenizer="bytes", seed=0, limits=Limits(turn_tokens=150)) as engine:
        return await engine.group(TASK, n), engine.tokenizer


async def test_the_example_plays_exact_and_repeatable_episodes(uniform, example_file):
    group, tokenizer = await play(uniform(), 8)
    assert {episode.status for episode in group} == {"completed", "truncated"}
    for episode in group:
        length = len(episode.response_ids)
        assert (episode.response_ids[-1] == tokenizer.eos_id) == (episode.status == "completed")
        assert episode.loss_mask == [1] * length
        assert episode.logprobs == [-math.log(tokenizer.size)] * length
    by_name, _ = await play(f"{example_file}:Uniform", 8)
    assert [episode.response_ids for episode in by_name] == [episode.response_ids for episode in group]


def test_the_example_needs_only_public_names():
    assert re.findall(r"(?:from|import) (rollgym\S*)", EXAMPLE) == ["rollgym"]


@pytest.mark.parametrize(("error", "fault"), [(Unavailable, "service"), (Refused, "setup")])
async def test_an_outage_or_a_refusal_fails_the_episode(uniform, error, fault):
    class Failing(uniform):
        async def generate(self, request):
            raise error("no")

    [episode], _ = await play(Failing())
    assert (episode.status, episode.fault) == ("failed", fault)


async def test_a_server_error_stops_the_run(uniform):
    class Failing(uniform):
        async def generate(self, request):
            raise ServerError("broken")

    with pytest.raises(ServerError, match="broken"):
        await play(Failing())


@pytest.mark.parametrize(("capped", "reason"), [(False, "context"), (True, "tokens")])
async def test_a_short_reply_at_a_limit_truncates_the_episode(uniform, capped, reason):
    class Short(uniform):
        async def generate(self, request):
            return Generation([], [], "length", capped=capped)

    [episode], _ = await play(Short())
    assert (episode.status, episode.reason) == ("truncated", reason)


async def test_a_policy_that_could_not_start_is_closed(uniform):
    class Closing(uniform):
        closed = False

        async def aclose(self):
            self.closed = True

    with pytest.raises(InputError, match="no tokenizer"):
        async with Engine(policy := Closing(), "math"):
            pass
    assert policy.closed
