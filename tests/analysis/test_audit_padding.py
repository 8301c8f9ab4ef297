"""Padded rows must read as the same rows without padding."""

import math

import pytest
from transformers import AutoTokenizer

from rollgym import InputError
from rollgym.analysis.audit.rollouts import read_rollout
from rollgym.policies.tokenizer import Tokenizer
from tests.support import SMOL, write_rows

END = 2  # SmolLM2 pads with the token that ends a turn
PROMPT, RESPONSE = [1, 4093, 198, 50], [60, 61, 62, 63, END]
MASK, LOGPROBS = [1, 0, 0, 1, 1], [-0.5, 0.0, 0.0, -1.5, -0.25]


def layouts(left, right, pad, filler):
    prompt, response = [pad] * left + PROMPT, RESPONSE + [pad] * right
    before, after = [0] * left + [1] * len(PROMPT), [1] * len(RESPONSE) + [0] * right
    mask, logprobs, lead = MASK + [0] * right, LOGPROBS + [filler] * right, [0] * len(prompt)
    whole = {"input_ids": prompt + response, "attention_mask": before + after}
    parts = {"prompt_ids": prompt, "response_ids": response}
    padded, plain = {"loss_mask": mask, "logprobs": logprobs}, {"loss_mask": MASK, "logprobs": LOGPROBS}
    prompt_marks = {"attention_mask": before} if len(prompt) != len(response) else {}
    loss_masks = {"prompt_mask": lead, "completion_mask": mask, "completion_logprobs": logprobs}
    return {
        "verl": whole
        | {"prompts": prompt, "responses": response, "response_mask": mask, "rollout_log_probs": logprobs},
        "trl": {
            **{
                "prompt_ids": prompt,
                "prompt_mask": before,
                "completion_ids": response,
                "completion_mask": after,
            },
            **{"tool_mask": MASK + [1] * right, "sampling_per_token_logps": logprobs},
        },
        "padded lists": whole | padded,
        "plain lists": whole | plain,
        "padded length": whole | padded | {"response_length": len(response)},
        "plain length": whole | plain | {"response_length": len(RESPONSE)},
        "plain length, padded lists": whole | padded | {"response_length": len(RESPONSE)},
        "whole lists": whole | {"loss_mask": lead + mask, "logprobs": lead + logprobs},
        "parts": parts | padded | {"attention_mask": before + after},
        "parts, prompt marked": parts | padded | prompt_marks,
        "masks of the loss": parts | loss_masks,
        "parts, unmarked": parts | padded,
        "parts, unmarked, plain lists": parts | plain,
        "whole, unmarked": {"tokens": prompt + response} | padded,
    }


@pytest.mark.parametrize(("left", "right"), [(0, 0), (1, 1), (3, 0), (0, 4), (4, 9)])
@pytest.mark.parametrize(("pad", "filler"), [(END, 0.0), (0, -1.0), (-100, math.nan)])
def test_each_layout_reads_as_it_would_without_padding(smol, left, right, pad, filler):
    for name, row in layouts(left, right, pad, filler).items():
        assert read_rollout(row, smol) == (PROMPT, RESPONSE, MASK, LOGPROBS, bool(left or right), 0), name


@pytest.mark.parametrize("filler", [0.0, -1.0, 1.0])
def test_without_a_mask_the_end_of_the_turn_is_told_from_the_pads_by_its_log_prob(smol, filler):
    for response, logprobs in (([60, END], [-0.5, -0.25]), ([60], [-0.5])):
        row = {
            "prompt_ids": PROMPT,
            "response_ids": response + [END] * 3,
            "logprobs": logprobs + [filler] * 3,
        }
        assert read_rollout(row, smol)[:4] == (PROMPT, response, [1] * len(response), logprobs)


def test_end_tokens_that_were_sampled_are_no_padding(smol):
    row = {"prompt_ids": PROMPT, "response_ids": [60, END, END], "logprobs": [-1, -0.5, -0.25]}
    assert read_rollout(row | {"loss_mask": [1, 1, 1]}, smol).response == [60, END, END]


def test_a_batch_that_transformers_padded_is_read(smol):
    source, texts = AutoTokenizer.from_pretrained(SMOL), ["A short one", "One that is a good deal longer"]
    prompts, responses = (source(texts, padding=True, padding_side=side) for side in ("left", "right"))
    for n, text in enumerate(texts):
        row = {
            "input_ids": prompts.input_ids[n] + responses.input_ids[n],
            "loss_mask": responses.attention_mask[n],
        }
        for marks in ({}, {"attention_mask": prompts.attention_mask[n] + responses.attention_mask[n]}):
            assert read_rollout(row | marks, smol)[:2] == (source.encode(text), source.encode(text))


def test_padding_that_is_trained_on_fails(cli, tmp_path):
    row = layouts(2, 3, END, 0.0)["padded lists"]
    rows = [
        row,
        row
        | {"loss_mask": [*MASK, 1, 1, 1], "prompts": row["input_ids"][:6], "responses": row["input_ids"][6:]},
    ]
    status, out, _ = cli("audit", write_rows(tmp_path / "r.jsonl", rows), "--tokenizer", SMOL)
    assert status == 1 and "in 1 episodes, padding is trained on" in out and "the mask is 1 on 3 pads" in out
    assert "padding was removed from 2 episodes" in out


def test_padding_that_cannot_be_placed_is_refused(smol):
    row = {"prompt_ids": PROMPT, "response_ids": RESPONSE}
    with pytest.raises(InputError, match="3 entries, for a prompt of 4 ids"):
        read_rollout(row | {"attention_mask": [0, 1, 1]}, smol)
    with pytest.raises(InputError, match="padding between its tokens"):
        read_rollout(row | {"attention_mask": [1] * 4 + MASK}, smol)
    starts_with_its_pad = Tokenizer(AutoTokenizer.from_pretrained(SMOL, pad_token="<|im_start|>"))
    assert read_rollout(row, starts_with_its_pad).prompt == PROMPT
    with pytest.raises(InputError, match="add an `attention_mask`"):
        read_rollout(row | {"prompt_ids": [1, *PROMPT]}, starts_with_its_pad)
