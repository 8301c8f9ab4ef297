"""The audit of log-probs that a real sampler gave, in full and half precision, clean and damaged."""

import asyncio
import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch

from rollgym import Engine, Limits, Run, Sampling, Task, TransformersPolicy
from rollgym.analysis.audit.logprobs import local
from rollgym.analysis.audit.logprobs.comparison import SampledToken
from rollgym.analysis.audit.logprobs.local import LocalReference
from rollgym.analysis.audit.result import Statistics
from rollgym.policies.tokenizer import Tokenizer
from tests.support import read_run, search_env, write_rows
from tests.support.models import random_model

TASKS = [Task(id=n, prompt=f"Question {n}?", answer="a") for n in range(8)]
TEMPERATURE = 0.8


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("float32", "bfloat16", "float16")}
    for precision, folder in folders.items():
        settings = {
            "limits": Limits(turn_tokens=50),
            "sampling": Sampling(temperature=TEMPERATURE),
            "seed": 0,
        }
        engine = Engine(TransformersPolicy(tiny_model, dtype=precision), search_env(), **settings)
        asyncio.run(Run.play(engine, TASKS, folder))
    return folders


@pytest.fixture
def audit_rows(cli, tiny_model, tmp_path):
    """Audits episodes as another pipeline's, which have no checksums to give damage away."""

    def audit(rows, *flags, temperature=TEMPERATURE, model=tiny_model):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        status, out, err = cli("audit", file, "--model", model, "--temperature", temperature, *flags)
        return status, out + err

    return audit


def cause_in(out):
    return re.search("likely cause: (.*)", out)[1]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_run_records_its_precision_and_needs_no_tolerance(cli, runs, tiny_model, precision):
    assert json.loads((runs[precision] / "run.json").read_text())["precision"] == precision
    status, out, _ = cli("audit", runs[precision], "--model", tiny_model)
    assert status == 0 and "unchecked" not in out and "weights a few steps old" in out
    explained, found = re.search(
        rf"{precision} explains differences of (\S+), and these are (\S+)", out
    ).groups()
    assert 0.5 < float(found) / float(explained) < 1.5
    # Given, even the default tolerance keeps its meaning.
    assert cli("audit", runs[precision], "--model", tiny_model, "--tolerance", 0.001)[0] == 1


def test_a_run_without_a_precision_is_audited_as_float32_unless_one_is_given(cli, runs, tiny_model, tmp_path):
    folder = shutil.copytree(runs["bfloat16"], tmp_path / "run")
    description = json.loads((folder / "run.json").read_text())
    del description["precision"]
    (folder / "run.json").write_text(json.dumps(description))
    status, out, _ = cli("audit", folder, "--model", tiny_model)
    assert status == 1 and "--precision" in out
    outcomes = [
        cli("audit", folder, "--model", tiny_model, "--precision", p)[0] for p in ("bfloat16", "float16")
    ]
    assert outcomes == [0, 1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_cause_is_named(audit_rows, runs, tmp_path, precision):
    clean, flags = read_run(runs[precision]), ("--precision", precision)
    for step, side in ((1, "before"), (-1, "after")):
        rows = [row | {"logprobs": np.roll(row["logprobs"], step).tolist()} for row in clean[:3]]
        status, out = audit_rows(rows, *flags)
        assert status == 1 and f"shifted by one: each is that of the token {side}" in cause_in(out)
        assert "tolerance" not in out

    for stated in (TEMPERATURE / 1.05, 1.5):
        status, out = audit_rows(clean, *flags, temperature=stated)
        estimate = re.search(r"another temperature: the log-probs fit ([\d.]+),", cause_in(out))[1]
        assert status == 1 and float(estimate) == pytest.approx(TEMPERATURE, rel=0.01)

    rows = copy.deepcopy(clean)
    rows[2]["response_ids"][20] ^= 1
    status, out = audit_rows(rows, *flags)
    assert status == 1 and re.search("a changed token in .*line 3, at position 20 ", cause_in(out))

    other = random_model()
    with torch.no_grad():
        for weights in other.parameters():
            weights += 0.03 * torch.randn_like(weights)
    other.save_pretrained(tmp_path / "other")
    status, out = audit_rows(clean, *flags, "--tokenizer", "bytes", model=tmp_path / "other")
    assert status == 1 and "a general drift, as from other weights" in cause_in(out)


def test_a_run_folder_names_the_cause_too(cli, runs, tiny_model, tmp_path):
    folder, episodes = shutil.copytree(runs["bfloat16"], tmp_path / "run"), read_run(runs["bfloat16"])
    for episode in episodes:
        episode["segments"][0]["temperature"] = 0.6
    write_rows(folder / "trajectories.jsonl", episodes)
    status, out, _ = cli("audit", folder, "--model", tiny_model)
    assert status == 1 and "(line 1)" in out and re.search(r"fit 0\.(80|79)\d, not 0\.6", cause_in(out))


def test_episodes_too_short_to_fail_alone_fail_together(audit_rows, runs):
    rows = []
    for row in read_run(runs["bfloat16"]):
        for at in range(0, len(row["response_ids"]), 6):
            prompt = row["prompt_ids"] + row["response_ids"][:at]
            rest = {name: row[name][at : at + 2] for name in ("response_ids", "logprobs")}
            rows.append({"prompt_ids": prompt, **rest})
    status, out = audit_rows(rows, "--precision", "bfloat16", temperature=TEMPERATURE * 1.05)
    assert status == 1 and "each episode passes" in out and "another temperature" in cause_in(out)


def test_a_tolerance_decides_alone_but_what_it_hides_is_noted(audit_rows, runs):
    rows, flags = read_run(runs["bfloat16"]), ("--precision", "bfloat16", "--tolerance", 5)
    status, out = audit_rows(rows, *flags, temperature=TEMPERATURE * 1.1)
    assert status == 0 and "more than bfloat16 explains" in out and "cannot tell apart" not in out
    assert "more than bfloat16 explains" not in audit_rows(rows, *flags)[1]


def test_a_sample_is_seeded_and_leaves_the_other_checks_whole(cli, audit_rows, runs, tiny_model, tmp_path):
    folder, episodes = shutil.copytree(runs["float32"], tmp_path / "run"), read_run(runs["float32"])
    for episode in episodes[:4]:
        episode["logprobs"][0] -= 1
    write_rows(folder / "trajectories.jsonl", episodes)
    audit = ["audit", folder, "--model", tiny_model, "--sample", 1, "--seed"]
    outcomes = [cli(*audit, seed)[:2] for seed in (0, 1, 0)]
    assert {status for status, _ in outcomes} == {0, 1} and outcomes[0] == outcomes[-1]
    assert all("(not in the sample)" in out for status, out in outcomes if status == 0)
    assert "in 1 episodes, log-probs are not" in audit_rows(episodes[:4], "--sample", 1)[1]

    episodes = read_run(runs["float32"])
    episodes[5]["loss_mask"][3] = 0
    write_rows(folder / "trajectories.jsonl", episodes)
    assert all(re.search(r"line 6\b.*position 3", cli(*audit, seed)[1]) for seed in (0, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision fp8", "one of float32"),
        ("--sample 3", "needs --model"),
        ("--seed 3", "for --sample"),
        ("--model http://127.0.0.1:1 --device cpu", "names a server"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(cli, runs, flags, message):
    status, _, err = cli("audit", runs["float32"], *flags.split())
    assert status == 2 and message in err


def test_the_importance_ratio_is_the_models_probability_over_the_recorded_one():
    figures = Statistics.of([np.log(np.float32([0.5, 0.5, 1])), np.log(np.float32([2]))])
    assert figures.mean == pytest.approx(-np.log(2) / 4) and figures.sizes[-1] == pytest.approx(np.log(2))
    assert (figures.mean_ratio, figures.clipped) == pytest.approx((5.5 / 4, 0.75))
    assert figures.sequence_ratios == pytest.approx((0.5, 4))


@pytest.mark.parametrize(
    ("kind", "changes", "longest_pass"),
    [
        ("llama", {}, 16),
        ("mistral", {"sliding_window": 10}, 16),
        ("mamba", {}, 69),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 69),
    ],
)
def test_a_long_sequence_goes_through_in_spans_and_gives_what_one_pass_does(
    monkeypatch, kind, changes, longest_pass
):
    monkeypatch.setattr(local, "_SPAN", 16)
    model = random_model(kind, **changes)
    ids = torch.randint(Tokenizer.load("bytes").size, (70,)).tolist()
    with torch.inference_mode():
        plain = (model(torch.tensor([ids])).logits[0] / 0.7).log_softmax(-1)
    passes = []
    model.register_forward_hook(
        lambda _, given, output: passes.append((given[0].shape[1], output.logits.shape[1]))
    )
    positions = [*range(14), *range(45, 65)]  # an observation fills a whole span between them
    tokens = [SampledToken(at, ids[5 + at], 0.0, 0.7, ()) for at in positions]
    found = LocalReference(model).compare(ids[:5], ids[5:], tokens)
    assert found.expected == pytest.approx([float(plain[4 + at, ids[5 + at]]) for at in positions], abs=1e-4)
    assert max(fed for fed, _ in passes) == longest_pass and max(rows for _, rows in passes) <= 16
