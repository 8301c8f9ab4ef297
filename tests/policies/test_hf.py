import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
import torch

from rollgym import Engine, InputError, Limits, Request, Sampling, TransformersPolicy, Unavailable
from rollgym.policies.tokenizer import Tokenizer
from tests.support import SMOL, TASK, search_env
from tests.support.models import random_model
from tests.support.serving import until

BYTES = Tokenizer.load("bytes")
ARCHITECTURES = {
    "llama": ({}, True),
    "qwen3": ({}, True),
    "gpt2": ({}, True),
    "mistral": ({"sliding_window": 8}, True),
    "gemma3_text": ({"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, True),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "bloom": ({}, False),
}


@asynccontextmanager
async def running(model, **settings):
    """Yields the policy, and the number of tokens fed to each forward pass."""
    async with aclosing(TransformersPolicy(model, **settings)) as policy:
        await policy.start(BYTES)
        fed = []
        hook = model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: fed.append(args[0].numel())
        )
        yield policy, fed
        hook.remove()


def reference(model, prompt, ids, temperature=1.0):
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def prompt(seed, length):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.mark.parametrize("kind", ARCHITECTURES)
async def test_concurrent_turns_have_the_log_probs_of_a_plain_forward_pass(kind):
    changes, batched = ARCHITECTURES[kind]
    model = random_model(kind, **changes)
    seen = []

    async def episode(policy, n):
        ids = prompt(0, 9) + prompt(n, (3, 20, 600)[n])
        for turn in range(2):
            request = Request(ids, 6 + n, Sampling(temperature=0.7, top_p=0.9), key=str(n), seed=n)
            generation = await policy.generate(request)
            seen.append((ids, generation))
            # The engine may drop the end of a generation, which the cache has already taken in.
            ids = ids + generation.ids[: 3 if n else None] + prompt(turn, 5)

    async with running(model) as (policy, fed):
        await asyncio.gather(*(episode(policy, n) for n in range(3)))
    assert (len(fed) < sum(len(generation.ids) for _, generation in seen)) == batched
    for ids, generation in seen:
        expected = reference(model, ids, generation.ids, 0.7)[range(len(generation.ids)), generation.ids]
        assert generation.logprobs == pytest.approx(expected.tolist(), abs=5e-4)


async def test_a_later_turn_and_a_sibling_feed_only_their_new_tokens():
    async with running(random_model()) as (policy, fed):
        first = await policy.generate(Request(prompt(1, 50), 4, key="a"))
        await policy.generate(Request(prompt(1, 50) + first.ids + prompt(2, 10), 1, key="a"))
        await policy.generate(Request(prompt(1, 50), 1, key="b"))
    assert fed == [50, 1, 1, 1, 11, 1]


async def test_a_seed_gives_the_same_tokens_alone_and_in_company():
    requests = [Request(prompt(1, 12), 12, key=str(seed), seed=seed) for seed in range(6)]
    async with running(random_model(), batch_size=4) as (policy, _):
        together = await asyncio.gather(*map(policy.generate, requests))
        alone = [await policy.generate(request) for request in requests]
    assert [g.ids for g in together] == [g.ids for g in alone]
    assert len({tuple(g.ids) for g in alone}) == 6


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.3}, {"temperature": 0}, {"temperature": 0.4}])
async def test_tokens_are_drawn_from_the_distribution_that_was_asked_for(settings):
    model, ids, sampling = random_model(), prompt(3, 5), Sampling(**settings)
    async with running(model) as (policy, _):
        drawn = await asyncio.gather(
            *(policy.generate(Request(ids, 1, sampling, seed=n)) for n in range(400))
        )
    chances, order = reference(model, ids, [0], sampling.temperature or 1)[0].exp().sort(descending=True)
    allowed = (
        1
        if sampling.temperature == 0
        else sampling.top_k or int((chances.cumsum(0) < sampling.top_p).sum()) + 1
    )
    tokens = [generation.ids[0] for generation in drawn]
    assert set(tokens) <= set(order[:allowed].tolist())
    assert tokens.count(order[0]) / 400 == pytest.approx(
        float(chances[0] / chances[:allowed].sum()), abs=0.08
    )


async def test_generation_stops_at_a_tag_and_at_the_models_end_token():
    model = random_model()
    async with running(model) as (policy, _):
        free = (await policy.generate(Request(prompt(1, 9), 60, seed=1))).ids
        at = next(n for n in range(8, 60) if BYTES.decode(free[n - 2 : n]).isascii())
        stopped = await policy.generate(
            Request(prompt(1, 9), 60, stop=(BYTES.decode(free[at - 2 : at]),), seed=1)
        )
    assert (stopped.ids, stopped.finish) == (free[:at], "stop")
    model.generation_config.eos_token_id = [free[0]]
    async with running(model) as (policy, _):
        ended = await policy.generate(Request(prompt(1, 9), 60, seed=1))
    assert (ended.ids, ended.finish) == (free[:1], "eos")


async def test_abort_returns_what_was_sampled_and_cancel_spares_the_others():
    model = random_model()
    model.lm_head.weight.data[BYTES.eos_id] = 0
    async with running(model) as (policy, fed):
        a, b = (
            asyncio.create_task(policy.generate(Request(prompt(1, 9), 4000, Sampling(top_k=5), key=k)))
            for k in "ab"
        )
        await until(lambda: len(fed) > 5)
        a.cancel()
        policy.abort("b")
        assert (await b).finish == "abort" and 0 < len((await b).ids) < 4000


async def test_nan_is_an_outage():
    model = random_model()
    async with running(model) as (policy, _):
        model.lm_head.weight.data[3] = torch.nan
        with pytest.raises(Unavailable, match="NaN"):
            await policy.generate(Request([1, 2], 3))


async def test_the_models_context_truncates_the_episode():
    policy = TransformersPolicy(random_model("gpt2", max_position_embeddings=420))
    async with Engine(
        policy, search_env(), tokenizer=BYTES, limits=Limits(turn_tokens=200), seed=0
    ) as engine:
        episode = await engine.run(TASK)
    assert (episode.reason, len(episode.prompt_ids + episode.response_ids)) == ("context", 420)


@pytest.mark.parametrize(
    "model, tokenizer, device, message",
    [
        ("/no/such/model", None, None, "cannot load the model"),
        (None, SMOL, None, "is not that of"),
        (None, None, "warp", "cannot use the device 'warp'"),
    ],
)
async def test_bad_settings_are_named(tiny_model, model, tokenizer, device, message):
    policy = TransformersPolicy(model or tiny_model, device=device)
    with pytest.raises(InputError, match=message):
        await Engine(policy, search_env(), tokenizer=tokenizer).__aenter__()


@pytest.mark.parametrize("update", ["tracked, in mid-episode", "untracked, between episodes"])
async def test_a_model_in_training_is_sampled_without_dropout_or_a_stale_cache(update):
    model, ids = random_model(attention_dropout=0.5).train(), prompt(1, 30)
    weight = model.model.layers[0].self_attn.k_proj.weight
    async with running(model) as (policy, _):
        await policy.generate(Request(ids, 2, key="a"))
        if update.startswith("untracked"):
            policy.release("a")
        (weight.data if update.startswith("untracked") else weight.detach()).mul_(2)
        generation = await policy.generate(Request(ids, 1, key="a"))
    assert model.training
    expected = reference(model.eval(), ids, generation.ids)[0, generation.ids[0]]
    assert generation.logprobs == pytest.approx([float(expected)], abs=5e-4)
