import json
from contextlib import ExitStack, aclosing

import pytest

from rollgym import Request, SGLangPolicy
from tests.support import shared
from tests.support.serving import free_port, serve
from tests.support.sglang import FakeSGLang


async def sizes_of(tokenizer, *urls):
    async with aclosing(SGLangPolicy(urls)) as policy:
        await policy.start(tokenizer)
        return list(await policy.cache_sizes())


def server(tokenizer, tokens=1000, **info):
    return serve(FakeSGLang(tokenizer, lambda body: [5], max_total_num_tokens=tokens, **info))


async def test_the_size_is_read_from_a_real_servers_description(smol):
    recorded = json.loads(shared("sglang/recorded/17_server_info.json").read_text())["response"]
    with server(smol) as sglang:
        sglang.info.update(recorded)
        assert await sizes_of(smol, sglang.url) == [16384]


@pytest.mark.parametrize(
    ("info", "sizes"),
    [
        ({"dp_size": 4}, [3000]),
        ({"enable_hierarchical_cache": True, "hicache_ratio": 2.5, "hicache_size": 0}, [2500]),
        ({"enable_hierarchical_cache": True, "hicache_ratio": 2.0, "hicache_size": 100}, [None]),
        ({"disable_radix_cache": True}, []),
        ({"tokens": None}, [None]),
    ],
)
async def test_the_servers_settings_change_its_size(smol, info, sizes):
    with server(smol, **info) as sglang:
        assert await sizes_of(smol, sglang.url) == sizes


@pytest.mark.parametrize(
    ("router", "reachable", "size"),
    [
        ("sglang-router", (1000, 3000), 4500),
        ("smg", (1000, 3000), 4500),
        ("smg", (), 500),
        ("sglang-router", (), None),
    ],
)
async def test_a_router_has_all_its_workers_caches_and_one_out_of_reach_is_like_the_others(
    smol, router, reachable, size
):
    with ExitStack() as stack:
        urls = [stack.enter_context(server(smol, tokens)).url for tokens in reachable]
        front = stack.enter_context(server(smol, 500))
        front.routes["/workers"] = {
            "workers": [{"url": url} for url in (*urls, f"http://127.0.0.1:{free_port()}")]
        }
        if router == "sglang-router":
            front.routes["/get_server_info"] = {"router_manager": False}
        assert await sizes_of(smol, front.url) == [size]


async def test_an_episode_goes_to_the_server_on_which_it_was_last_placed(smol):
    with server(smol) as first, server(smol) as second:
        async with aclosing(SGLangPolicy([first.url, second.url])) as policy:
            await policy.start(smol)
            for number, turns in ((1, 2), (0, 1)):
                policy.place("episode", number)
                for _ in range(turns):
                    await policy.generate(Request([1, 2], 1, key="episode"))
    assert (len(first.bodies), len(second.bodies)) == (1, 2)


@pytest.mark.parametrize("is_router", [True, False])
async def test_a_rerouted_episode_has_a_new_routing_key_from_then_on(smol, is_router):
    with server(smol) as front:
        front.routes |= {"/workers": {"workers": []}} if is_router else {}
        async with aclosing(SGLangPolicy(front.url)) as policy:
            await policy.start(smol)
            request = Request([1, 2], 1, key="episode")
            await policy.generate(request)
            assert policy.reroute("episode") == is_router
            await policy.generate(request)
            await policy.generate(request)
    first, second, third = (headers["X-SMG-Routing-Key"] for headers in front.headers)
    assert first == "episode" and second == third and (second != first) == is_router
