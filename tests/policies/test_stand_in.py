"""The stand-in servers answer as the recorded real one did."""

import asyncio
import json

import httpx
import pytest

from benchmarks.stand_in import generate_reply
from tests.support import shared
from tests.support.serving import serve, until
from tests.support.sglang import FakeSGLang

GENERATIONS = [
    "01_plain",
    "02_eos",
    "03_stop_no_stop_trim_true",
    "04_stop_midtoken_dot_no_stop_trim_true",
    "04_stop_midtoken_comma_no_stop_trim_true",
    "04_stop_midtoken_lt_no_stop_trim_true",
    "05_stop_on_last_allowed_token",
    "05_stop_spans_prompt",
    "05_stop_string_is_special_token",
    "06_length",
    "11_silent_clamp",
    "16_stop_missed_noncanonical_tokens",
    "16_stop_noncanonical_with_long_decoy",
]
REFUSALS = [
    "11_prompt_2045_scheduler_limit",
    "11_prompt_plus_new_too_long",
    "11_prompt_too_long",
    "12_33_stops",
    "12_bad_top_k",
    "12_empty_ids",
    "12_unknown_sampling_key",
]


def recorded(name):
    return json.loads(shared(f"sglang/recorded/{name}.json").read_text())


def assert_same_reply(ours, real):
    assert ours["output_ids"] == real["output_ids"]
    assert ours.keys() == real.keys()
    ours, real = ours["meta_info"], real["meta_info"]
    for name in ours.keys() - {"id", "output_token_logprobs"}:
        assert ours[name] == real[name]
    assert [e[1:] for e in ours["output_token_logprobs"]] == [e[1:] for e in real["output_token_logprobs"]]


@pytest.mark.parametrize("name", GENERATIONS)
def test_it_stops_where_the_real_server_did(smol, name):
    real = recorded(name)
    would_go_on = real["response"]["output_ids"] + [100] * 30
    with serve(FakeSGLang(smol, lambda body: would_go_on)) as server:
        server.version = real["response"]["meta_info"]["weight_version"]
        ours = httpx.post(f"{server.url}/generate", json=real["request"]).json()
    assert_same_reply(ours, real["response"])


@pytest.mark.parametrize("name", REFUSALS)
def test_it_refuses_what_the_real_server_did(smol, name):
    real = recorded(name)
    with serve(FakeSGLang(smol, list)) as server:
        reply = httpx.post(f"{server.url}/generate", json=real["request"])
    ours, theirs = reply.json()["error"], real["response"]["error"]
    assert reply.status_code == real["status"]
    assert ours in theirs if isinstance(theirs, str) else ours["message"] in theirs["message"]


async def test_it_aborts_as_the_real_server_did(smol):
    real = recorded("10_abort_generate")
    with serve(FakeSGLang(smol, lambda body: real["response"]["output_ids"] * 2)) as server:
        server.stall_after = 11
        async with httpx.AsyncClient(base_url=server.url) as client:
            generating = asyncio.create_task(client.post("/generate", json=real["request"]))
            await until(lambda: server.running)
            await client.post("/abort_request", json=recorded("10_abort_call")["request"])
            assert_same_reply((await generating).json(), real["response"])


def test_it_describes_itself_as_the_real_server_did(smol):
    routes = FakeSGLang(smol, list, max_total_num_tokens=16384).routes
    assert routes["/get_model_info"].items() <= recorded("17_get_model_info")["response"].items()
    assert routes["/get_server_info"].items() <= recorded("17_server_info")["response"].items()


def test_the_benchmarks_replies_have_every_field_of_a_real_one():
    real = recorded("03_stop_no_stop_trim_true")
    reply = real["response"]
    ours = generate_reply(reply["output_ids"], reply["text"], "</search>", len(real["request"]["input_ids"]))
    assert ours.keys() == reply.keys()
    assert ours["meta_info"].keys() == reply["meta_info"].keys()
    for name in ("finish_reason", "prompt_tokens", "completion_tokens", "weight_versions"):
        assert ours["meta_info"][name] == reply["meta_info"][name]
