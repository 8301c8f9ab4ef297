from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
import torch

from rollgym import Request, TransformersPolicy
from rollgym.concurrency import heartbeat
from rollgym.policies.hf import threads
from rollgym.policies.tokenizer import Tokenizer
from tests.support.models import random_model

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs torch with OpenMP")


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def counts_under(monkeypatch):
    """On four made-up cores, gives the threads of each pass while other programs take these loads."""
    for name in threads._USERS_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_our_cores", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(threads, "_MEASURED_SECONDS", float("-inf"))
    own, default = torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)
    in_a_new_thread(torch.set_num_threads, 4)

    async def counts_under(*loads, seeded=False):
        readings = (threads._Reading(n, sum(loads[:n])) for n in range(len(loads) + 1))
        monkeypatch.setattr(threads, "_read", lambda cores: next(readings))
        model, counts = random_model("llama"), []
        model.generation_config.eos_token_id = None
        async with aclosing(TransformersPolicy(model)) as policy:
            await policy.start(Tokenizer.load("bytes"))
            model.register_forward_pre_hook(lambda *_: counts.append(torch.get_num_threads()))
            await policy.generate(Request([1, 2], len(loads), seed_required=seeded))
        assert (torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)) == (own, 4)
        return counts

    yield counts_under
    in_a_new_thread(torch.set_num_threads, default)


async def test_the_model_takes_the_free_cores_and_changes_no_other_threads_count(counts_under):
    assert await counts_under(4, 0.1, 1, 3.5) == [1, 4, 3, 1]


async def test_under_a_seed_the_count_does_not_depend_on_the_load(counts_under):
    assert await counts_under(4, 0, seeded=True) == [2, 2]


async def test_a_count_that_the_user_set_is_kept(counts_under, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert await counts_under(4) == [4]


async def test_each_pass_is_a_sign_of_life(counts_under):
    before = heartbeat.beats()
    await counts_under(4, 4, 4)
    assert heartbeat.beats() - before >= 3
