"""SGLang's scores against those of the same model in this process."""

import asyncio
import subprocess
import sys

import pytest

from rollgym import Engine, Limits, Scorer, Task, Transcript
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.hf.policy import load_model
from rollgym.policies.tokenizer import Tokenizer
from tests.real.processes import SERVER, Process
from tests.support import ROOT, SMOL
from tests.support.models import save_head

pytestmark = pytest.mark.real
TRANSCRIPTS = [
    Transcript.of("What is 3 + 4 - 2?", "3 + 4 = 7.\n\n7 - 2 = 5.\n\nThe answer is 5."),
    Transcript.of("Halve 9.", "It is ки 4 <|im_end|>"),
]


async def largest_difference(url, model, layout):
    found = []
    for name in (url, f"hf:{model}"):
        async with Scorer(name, layout) as scorer:
            scores = await asyncio.gather(*map(scorer.score, TRANSCRIPTS))
        found.append([step for score in scores for step in score.steps])
    assert len(set(found[0])) == len(found[0]) > 1
    print(difference := max(abs(a - b) for a, b in zip(*found, strict=True)))
    return difference


async def test_the_candidates_log_probs_agree(sglang):
    assert await largest_difference(sglang.url, SMOL, "math-shepherd") < 1e-3


async def test_classify_agrees(tmp_path):
    model = save_head(
        tmp_path / "model", Tokenizer.load("bytes").source, "SequenceClassification", 1, head_dim=64
    )
    # Only SGLang's own Llama has the head. On a CPU it imports vllm, but never calls it.
    (stub := tmp_path / "vllm").mkdir()
    (stub / "_custom_ops.py").write_text("rotary_embedding = None")
    arguments = [
        model if word == SMOL else word for word in SERVER if word not in ("--model-impl", "transformers")
    ]
    with Process([*arguments, "--is-embedding"], tmp_path / "server.log", modules=tmp_path) as server:
        assert await largest_difference(server.url, model, "chat") < 1e-3


async def test_a_step_search_on_the_server_passes_the_audit(sglang):
    settings = {
        "scorer": Scorer(sglang.url, "math-shepherd"),
        "step_separator": ".",
        "limits": Limits(tokens=40),
    }
    async with Engine(sglang.url, "math", **settings) as engine:
        found = await engine.beam(Task(id="1", prompt="What is 3 + 4?", answer="7"), 2, 2)
        audit = Audit(engine.tokenizer, load_model(SMOL))
    assert [audit.check(episode) for episode in found] == [None] * len(found)
    assert audit.result.recomputed == audit.result.sampled > 0


def test_the_best_of_n_example_draws_its_plot(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "examples/best_of/reviews.py", tmp_path, "--limit", "2"], check=True
    )
    assert (tmp_path / "best-of.png").read_bytes().startswith(b"\x89PNG")
    assert len((tmp_path / "winners.jsonl").read_text().splitlines()) == 2
