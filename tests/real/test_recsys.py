"""A real server, over a small random model that has semantic ID tokens."""

import asyncio

import pytest

from rollgym import Engine, Limits, make_env
from rollgym.envs.recsys.env import RecSys
from rollgym.policies.hf.policy import load_model
from tests.real.processes import SERVER, Process, router
from tests.support import SMOL, read_run, write_rows
from tests.support.recsys import CODES, brute_force, onerec_row, save_sid_model, sid, write_catalog

pytestmark = pytest.mark.real
SIDS = [sid(*codes) for codes in CODES]
TASK = RecSys.task_from_row(onerec_row(), 0)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recsys")
    catalog = write_catalog(folder)
    model = save_sid_model(folder / "model", catalog)
    with Process([model if word == SMOL else word for word in SERVER], folder / "server.log") as server:
        yield server, model, catalog


def test_constrained_samples_through_the_router_are_items_and_pass_the_audit(cli, served, tmp_path):
    server, model, catalog = served
    tasks = write_rows(tmp_path / "rows.jsonl", map(onerec_row, "abcd"))
    options = ["--set", f"catalog={catalog}", "--set", "constrained=true", "--set", "think_tokens=6"]
    with router(server, tmp_path / "router.log") as front:
        command = ["run", "recsys", "--tasks", tasks, "--policy", front.url, "--out", tmp_path / "run"]
        status, _, err = cli(*command, *options, "-n", 8, "--temperature", 0.7)
    assert status == 0, err
    written = [episode["segments"][-1]["text"] for episode in read_run(tmp_path / "run")]
    assert len(written) == 32 and len(set(written)) > 1 and set(written) <= set(SIDS)
    status, out, _ = cli("audit", tmp_path / "run", "--model", model)
    assert status == 0 and "unchecked" not in out, out


async def test_an_exhaustive_beam_equals_brute_force_amid_other_traffic(served):
    server, model, catalog = served
    async with (
        Engine(server.url, make_env("recsys", catalog=catalog, beam=100, think=False)) as engine,
        Engine(server.url, "recsys", limits=Limits(tokens=40)) as other,
    ):
        episode, _ = await asyncio.gather(engine.run(TASK), other.group(TASK, 4))
        paths = [engine.tokenizer.encode([(text, True)]) for text in SIDS]
    expected = dict(zip(SIDS, brute_force(load_model(model), episode.prompt_ids, paths), strict=True))
    ranked = dict(episode.segments[-1].ranked)
    assert list(ranked) == sorted(expected, key=expected.get, reverse=True)
    assert ranked == pytest.approx(expected, abs=1e-3)
