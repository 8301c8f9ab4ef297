"""Constrained sampling and the beam, on a real model in this process."""

import json
from collections import Counter
from math import log2

import numpy as np
import pytest

from rollgym import Engine, InputError, Limits, Sampling, TransformersPolicy, make_env
from rollgym.envs.recsys.case import case_of
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.env import RecSys
from rollgym.envs.recsys.reward import ranking_metrics
from rollgym.policies.hf import batch, forward
from rollgym.rollout.context.decoders import _draw
from rollgym.trainers.player import Player
from tests.support import read_run, trainer_settings, write_rows
from tests.support.models import random_model
from tests.support.recsys import CODES, brute_force, onerec_row, sid

TASK = RecSys.task_from_row(onerec_row(), 0)
SIDS = [sid(*codes) for codes in CODES]


@pytest.mark.parametrize("kind", ["packed", "windowed", "separate", "in parts"])
async def test_an_exhaustive_beam_equals_brute_force(catalog, tokenizer, kind, monkeypatch):
    window = {"kind": "mistral", "sliding_window": 2} if kind == "windowed" else {}
    model = random_model(vocab_size=tokenizer.size, **window)
    if kind == "separate":
        monkeypatch.setattr(batch, "choose_forward", forward.Separate)
    if kind == "in parts":
        monkeypatch.setattr("rollgym.policies.hf.policy._BRANCHES", 5)
    env = make_env("recsys", catalog=catalog, beam=100, think_tokens=5)
    async with Engine(TransformersPolicy(model), env, tokenizer=tokenizer, seed=0) as engine:
        episode = await engine.run(TASK)
    context = episode.prompt_ids + episode.response_ids[:-3]
    totals = brute_force(model, context, [tokenizer.encode([(text, True)]) for text in SIDS])
    expected = sorted(zip(SIDS, totals, strict=True), key=lambda pair: -pair[1])
    ranked = episode.segments[-1].ranked
    assert [text for text, _ in ranked] == [text for text, _ in expected]
    assert [total for _, total in ranked] == pytest.approx([total for _, total in expected], abs=1e-4)
    assert (episode.segments[-1].text, episode.metrics["recall@100"]) == (expected[0][0], 1)


async def test_the_beam_takes_one_pass_a_level_and_feeds_the_prompt_once(catalog, tokenizer):
    model, fed = random_model(vocab_size=tokenizer.size), []
    env = make_env("recsys", catalog=catalog, beam=4, think=False)
    async with Engine(TransformersPolicy(model), env, tokenizer=tokenizer) as engine:
        model.register_forward_pre_hook(lambda _, arguments: fed.append(arguments[0].shape[1]))
        episode = await engine.run(TASK)
    assert fed == [len(episode.prompt) - 1, 1, 3 * 2, 4 * 3]


async def test_constrained_samples_are_items_as_often_as_their_log_probs_say(catalog, tokenizer):
    policy = TransformersPolicy(random_model(vocab_size=tokenizer.size), batch_size=64)
    env = make_env("recsys", catalog=catalog, constrained=True, think=False)
    async with Engine(policy, env, tokenizer=tokenizer, seed=0, sampling=Sampling(temperature=1.5)) as engine:
        episodes = await engine.group(TASK, 600)
    chances = {episode.text: np.exp(sum(episode.logprobs)) for episode in episodes}
    assert set(chances) <= set(SIDS) and sum(chances.values()) == pytest.approx(1, abs=0.02)
    for text, count in Counter(episode.text for episode in episodes).items():
        assert count / 600 == pytest.approx(chances[text], abs=0.05)


@pytest.mark.parametrize(
    ("sampling", "drawn"),
    [
        (Sampling(), {0, 1, 2}),
        (Sampling(top_k=2), {1, 2}),
        (Sampling(top_p=0.5), {1}),
        (Sampling(temperature=0), {1}),
    ],
)
def test_top_k_and_top_p_narrow_the_draw_but_not_the_log_prob(sampling, drawn):
    draws = dict(_draw(np.log([0.01, 0.06, 0.03]), sampling, u) for u in np.linspace(0, 0.999, 50))
    assert draws.keys() == drawn and np.exp(draws[1]) == pytest.approx(0.6)


@pytest.fixture
def run(cli, catalog, sid_model, tmp_path):
    def run(*more):
        tasks = write_rows(tmp_path / "rows.jsonl", map(onerec_row, "abc"))
        options = [
            "--set",
            f"catalog={catalog}",
            "--set",
            "think_tokens=4",
            "--temperature",
            0.8,
            "--seed",
            0,
        ]
        status, out, err = cli(
            "run",
            "recsys",
            "--tasks",
            tasks,
            "--policy",
            f"hf:{sid_model}",
            "--out",
            tmp_path / "run",
            *options,
            *more,
        )
        assert status == 0, err
        return tmp_path / "run", out

    return run


def test_the_audit_recomputes_constrained_log_probs_under_the_constraint(cli, run, sid_model, tokenizer):
    folder, _ = run("--set", "constrained=true", "-n", 4)
    episodes = read_run(folder)
    assert {e["segments"][-1]["logprob_kind"] for e in episodes} == {"constrained"}
    status, out, _ = cli("audit", folder, "--model", sid_model)
    assert status == 0 and "unchecked" not in out
    assert "flat" in cli("signal", folder)[1]

    episodes[0]["logprobs"][-1] -= 0.01
    write_rows(folder / "trajectories.jsonl", episodes)
    assert "has log-prob" in cli("audit", folder, "--model", sid_model)[1]
    episodes[0]["response_ids"][-3:] = tokenizer.encode([(sid(9, 2, 4), True)])
    episodes[0]["segments"][-1]["text"] = sid(9, 2, 4)
    write_rows(folder / "trajectories.jsonl", episodes)
    assert "not among the turn's choices" in cli("audit", folder)[1]


def test_a_beam_run_keeps_its_ranking_and_shows_the_baselines(cli, run, sid_model, tmp_path):
    (histories := tmp_path / "inter.json").write_text(json.dumps({"u": [20, 20, 3, 5, 5], "v": [4, 5, 5]}))
    folder, out = run("--set", "beam=10", "--set", f"popularity={histories}")
    assert ["model", "repeat", "popular"] in [line.split()[-3:] for line in out.splitlines()]
    episode = read_run(folder)[0]
    assert len(episode["segments"][-1]["ranked"]) == 10
    assert (episode["metrics"]["popular/item_recall@1"], episode["metrics"]["repeat/pass@10"]) == (1, 0)
    assert cli("audit", folder, "--model", sid_model)[0] == 0


def test_ranking_metrics_on_sids_and_on_items(catalog):
    row = onerec_row(history=[(9, 9, 9), (2, 2, 3)], targets=[(9, 9, 9), (1, 2, 3), (1, 2, 3), (2, 9, 9)])
    row["metadata"] = json.dumps({"answer_pid": [16, 20]})
    items = Catalog.read(catalog)
    case = case_of(RecSys.task_from_row(row, 0), items, None)
    found = ranking_metrics([tuple("293"), tuple("123"), tuple("999")], case, items, [2, 3])
    assert [found[f"{name}@2"] for name in ("pass", "position1_pass", "recall")] == [1, 0, 1 / 3]
    assert found["ndcg@3"] == pytest.approx((1 / log2(3) + 1 / 2) / (1 + 1 / log2(3) + 1 / 2))
    # (1, 2, 3) stands for item 0, so item 20 is missed.
    assert (found["item_recall@3"], found["repeat/position1_pass@2"]) == (1 / 2, 1)


async def test_a_trainer_must_opt_in_to_constrained_log_probs_and_cannot_train_on_a_beam(catalog, tokenizer):
    def player(options, **settings):
        config = trainer_settings(
            {"env": "recsys", "options": {"catalog": catalog, "think": False, **options}, **settings}
        )
        return Player(*config, TransformersPolicy(random_model(vocab_size=tokenizer.size)), tokenizer)

    with pytest.raises(InputError, match="constrained_logprobs: true"):
        await player({"constrained": True}).open()
    allowed = await player({"constrained": True}, constrained_logprobs=True).open()
    assert (await allowed.play(TASK)).text in SIDS
    beam = await player({"beam": 2}, constrained_logprobs=True).open()
    with pytest.raises(InputError, match="unset `beam`"):
        await beam.play(TASK)
    filtering = await player({}, limits=Limits(prompt_tokens=5, overlong="filter"), max_failures=1).open()
    assert (await filtering.play(TASK)).status == "failed"
    for opened in (allowed, beam, filtering):
        await opened.close()


def test_each_route_of_a_mix_is_audited_against_its_own_catalogue(cli, catalog, sid_model, tmp_path):
    items = json.loads(catalog.read_text())
    (tmp_path / "small.json").write_text(json.dumps(dict(list(items.items())[:3])))
    routes = {
        source: {"env": "recsys", "options": {"catalog": str(path), "constrained": True, "think": False}}
        for source, path in (("large", catalog), ("small", tmp_path / "small.json"))
    }
    rows = write_rows(
        tmp_path / "rows.jsonl", [onerec_row(history=[(1, 2, 4)]) | {"source": s} for s in routes]
    )
    run = "run", "mix", "--tasks", rows, "--policy", f"hf:{sid_model}", "--out", tmp_path / "run", "-n", 4
    assert "give each its own `name`" in cli(*run, "--set", f"routes={json.dumps(routes)}")[2]
    routes["small"]["name"] = "small"
    assert cli(*run, "--seed", 0, "--set", f"routes={json.dumps(routes)}")[0] == 0
    status, out, _ = cli("audit", tmp_path / "run", "--model", sid_model)
    assert status == 0 and "unchecked" not in out
    write_rows(
        tmp_path / "run/trajectories.jsonl",
        [e | {"environment": "small"} for e in read_run(tmp_path / "run")],
    )
    assert "is not among the turn's choices" in cli("audit", tmp_path / "run")[1]
