import os

import numpy as np
import pytest
import torch

from rollgym.policies.hf.policy import load_model
from rollgym.policies.tokenizer import Tokenizer
from tests.support import SMOL, write_rows


def rollout(tokenizer, *texts, model=None):
    """In slime's fields. `texts` are the policy's and the environment's in turn."""
    pieces = [tokenizer.encode([(text, True)]) for text in texts]
    tokens = tokenizer.encode_text("Question\n") + [token for piece in pieces for token in piece]
    mask = [1 - number % 2 for number, piece in enumerate(pieces) for _ in piece]
    logprobs = [-1.0] * len(mask)
    if model:
        with torch.inference_mode():
            every = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        logprobs = every[range(len(tokens) - 1), tokens[1:]][-len(mask) :].tolist()
    return {"tokens": tokens, "response_length": len(mask), "loss_mask": mask, "rollout_log_probs": logprobs}


def test_each_usual_layout_passes_and_one_changed_id_is_drift(cli, tiny_model, tmp_path):
    row = rollout(
        Tokenizer.load(tiny_model),
        "<search>a</search>",
        "b",
        "<answer>c</answer><|im_end|>",
        model=load_model(tiny_model),
    )
    tokens, length, mask, logprobs = row.values()
    lead = [0] * (len(tokens) - length)
    layouts = [
        row,
        {
            "prompt_ids": tokens[:-length],
            "response_ids": tokens[-length:],
            "response_mask": mask,
            "logprobs": logprobs,
        },
        {"input_ids": tokens, "mask": lead + mask, "log_probs": [None] * len(lead) + logprobs},
    ]
    status, out, _ = cli("audit", write_rows(tmp_path / "r.jsonl", layouts), "--model", tiny_model)
    assert status == 0 and f"{3 * sum(mask)} agree" in out and "unchecked" not in out

    changed = [*tokens[: len(lead) + 18], 7, *tokens[len(lead) + 19 :]]
    status, out, _ = cli(
        "audit", write_rows(tmp_path / "r.jsonl", [row, row | {"tokens": changed}]), "--model", tiny_model
    )
    assert (
        status == 1 and "in 1 episodes, log-probs are not the model's" in out and "line 2, position 19" in out
    )


def test_tokens_after_a_stop_tag_and_other_faults_are_counted(cli, smol, tmp_path):
    good = rollout(smol, "<search>a</search>", " b", " <answer>c</answer>")
    rows = [
        good,
        rollout(smol, "<search>a</search> one two three", " b", " c"),
        good | {"loss_mask": good["loss_mask"][1:]},
        good | {"rollout_log_probs": [float("nan")] * good["response_length"]},
    ]
    status, out, _ = cli("audit", write_rows(tmp_path / "r.jsonl", rows), "--tokenizer", SMOL)
    assert status == 1 and "3 trained tokens follow" in out and "' one two three'" in out
    assert "differ in length" in out and "no valid log-prob" in out and "needs --model" in out
    assert (
        cli("audit", write_rows(tmp_path / "r.jsonl", rows[:2]), "--tokenizer", SMOL, "--stop", "</code>")[0]
        == 0
    )


def test_a_seam_that_text_would_close_is_shown_without_failing(cli, smol, tmp_path):
    status, out, _ = cli(
        "audit",
        write_rows(tmp_path / "r.jsonl", [rollout(smol, "<search>a</search>", "<information>", "b")]),
        "--tokenizer",
        SMOL,
    )
    assert status == 0 and "['>', '<', 'information'] would become ['><'" in out


def test_slimes_dump_is_read_without_running_what_it_names(cli, smol, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    row = rollout(smol, "<search>a</search> junk")
    sample = row | {
        "metadata": {"a": Planted(), "b": np.arange(3), "c": {1}},
        "tokens": torch.tensor([0, *row["tokens"]])[1:],
    }
    torch.save({"rollout_id": 0, "samples": [sample, row | {"loss_mask": None}]}, tmp_path / "0.pt")
    status, out, _ = cli("audit", tmp_path / "0.pt", "--tokenizer", SMOL)
    assert status == 1 and "in 2 episodes, tokens after a stop tag" in out and not (tmp_path / "ran").exists()
    torch.save({"weights": 1}, tmp_path / "other.pt")
    assert "not a rollout dump" in cli("audit", tmp_path / "other.pt", "--tokenizer", SMOL)[2]


@pytest.mark.parametrize(
    ("row", "message"), [({"text": "a"}, "expected prompt_ids"), ({"tokens": ["a"]}, "list of numbers")]
)
def test_a_row_without_ids_is_refused(cli, tmp_path, row, message):
    status, _, err = cli("audit", write_rows(tmp_path / "r.jsonl", [row]), "--tokenizer", "bytes")
    assert status == 2 and "line 1" in err and message in err


def test_drift_comes_with_its_size_and_a_row_without_a_prompt_is_unchecked(cli, tiny_model, tmp_path):
    row = rollout(Tokenizer.load(tiny_model), "abc", model=load_model(tiny_model))

    def audit(row, *flags):
        return cli("audit", write_rows(tmp_path / "r.jsonl", [row]), "--model", tiny_model, *flags)

    rounded = [p - off for p, off in zip(row["rollout_log_probs"], (0.01, 0.25, 0), strict=True)]
    assert "largest difference is 0.25" in audit(row | {"rollout_log_probs": rounded})[1]
    assert "1 episodes lack log-probs or a prompt" in audit({"response_ids": [70], "logprobs": [-1.0]})[1]
    assert "is for a run folder" in audit(row, "--weight-version", "1")[2]
