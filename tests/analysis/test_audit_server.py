"""An SGLang server as the audit's reference. tests/real/test_sglang.py does the same on a real one."""

import json

import pytest
import torch
from aiohttp import web

from rollgym.analysis.audit.logprobs.comparison import SampledToken
from rollgym.analysis.audit.logprobs.local import LocalReference
from rollgym.analysis.audit.logprobs.server import ServerReference
from rollgym.policies.hf.policy import load_model
from tests.support import shared, write_rows
from tests.support.serving import serve

PROMPT, RESPONSE = list(b"A question?"), list(b"And here is the answer to it.")


class ScoringSGLang:
    """Gives a model's log-probs as SGLang does: raw for the prompt, and tempered for the reply."""

    def __init__(self, folder, dtype="float32", context=2048):
        self.model, self.bodies, self.heeds_temperature = load_model(folder, "cpu", dtype), [], True
        self.routes = {
            "/model_info": {"model_path": folder},
            "/server_info": {"dtype": dtype, "max_req_input_len": context - 6},
        }

    async def handle(self, request):
        if request.path != "/generate":
            return web.json_response(
                self.routes.get(request.path), status=200 if request.path in self.routes else 404
            )
        body = await request.json()
        self.bodies.append(body)
        return web.json_response({"meta_info": self.generate(body)})

    @torch.inference_mode()
    def generate(self, body):
        ids, parameters = list(body["input_ids"]), body["sampling_params"]
        temperature = (self.heeds_temperature and parameters["temperature"]) or 1

        def entries(row, tokens=None):
            tokens = tokens or row.topk(body["top_logprobs_num"]).indices.tolist()
            return [
                [logprob, token, None] for logprob, token in zip(row[tokens].tolist(), tokens, strict=True)
            ]

        meta = {"prompt_tokens": len(ids)}
        if (start := body.get("logprob_start_len")) is not None:
            rows = self.model(torch.tensor([ids])).logits[0, start:-1].float().log_softmax(-1)
            scored = [entries(row, [token])[0] for row, token in zip(rows, ids[start + 1 :], strict=True)]
            meta["input_token_logprobs"] = [[None, ids[start], None], *scored]
            meta["input_top_logprobs"] = [None, *map(entries, rows)]
        for _ in range(parameters["max_new_tokens"]):
            row = (self.model(torch.tensor([ids])).logits[0, -1].float() / temperature).log_softmax(-1)
            ids.append(int(row.argmax()))
            meta.setdefault("output_token_logprobs", []).append(entries(row, ids[-1:])[0])
            meta.setdefault("output_top_logprobs", []).append(entries(row))
            meta.setdefault("output_token_ids_logprobs", []).append(
                entries(row, body.get("token_ids_logprob"))
            )
        return meta


def tokens_at(temperature, constrained=False):
    return [
        SampledToken(at, token, 0.0, temperature, (3, token, 200) if constrained else ())
        for at, token in enumerate(RESPONSE)
        if not 8 < at < 14
    ]


@pytest.fixture
def rows(tiny_model, tmp_path):
    """A file whose log-probs are bfloat16's at temperature 0.7."""
    reference = LocalReference(load_model(tiny_model, "cpu", "bfloat16"))
    tokens = [SampledToken(at, token, 0.0, 0.7, ()) for at, token in enumerate(RESPONSE)]
    logprobs = reference.compare(PROMPT, RESPONSE, tokens).expected.tolist()
    return write_rows(
        tmp_path / "r.jsonl", [{"prompt_ids": PROMPT, "response_ids": RESPONSE, "logprobs": logprobs}]
    )


def test_the_stand_in_lists_a_prompts_log_probs_as_a_real_server_did(tiny_model):
    recorded = json.loads(shared("sglang/recorded/07_score_start_5.json").read_text())
    body = recorded["request"] | {"top_logprobs_num": 1}
    body["input_ids"] = [token % 256 for token in body["input_ids"]]
    ours = ScoringSGLang(tiny_model).generate(body)["input_token_logprobs"]
    theirs = recorded["response"]["meta_info"]["input_token_logprobs"]
    assert [(logprob is None, n) for logprob, n, _ in ours] == [(lp is None, n % 256) for lp, n, _ in theirs]


@pytest.mark.parametrize(
    ("temperature", "constrained", "requests"),
    [(1, False, 1), (0.2, False, 1), (1.3, False, 27), (0.7, True, 25)],
)
def test_a_server_gives_what_the_model_does_here(tiny_model, temperature, constrained, requests):
    tokens = tokens_at(temperature, constrained)
    with serve(ScoringSGLang(tiny_model)) as server:
        reference = ServerReference(server.url, None)
        reference.adopt_tokenizer(None)
        found = reference.compare(PROMPT, RESPONSE, tokens)
        reference.close()
    here = LocalReference(server.model).compare(PROMPT, RESPONSE, tokens)
    assert found.expected == pytest.approx(here.expected, abs=2e-4) and len(server.bodies) == requests
    assert found.at_temperature(1.05).expected == pytest.approx(here.at_temperature(1.05).expected, abs=0.02)


def test_a_half_precision_server_passes_clean_rows_and_names_a_temperature(cli, tiny_model, rows):
    with serve(ScoringSGLang(tiny_model, "bfloat16")) as server:
        status, out, _ = cli("audit", rows, "--model", server.url, "--temperature", 0.7)
        assert status == 0 and f"{len(RESPONSE)} agree" in out and "bfloat16 explains" in out
        status, out, _ = cli("audit", rows, "--model", server.url)
        assert status == 1 and "another temperature: the log-probs fit 0.70" in out


def test_what_a_server_cannot_do_is_refused_or_left_unchecked(cli, tiny_model, rows):
    audit = ["audit", rows, "--temperature", 0.7, "--precision", "bfloat16", "--model"]
    with serve(ScoringSGLang(tiny_model, context=40)) as server:
        status, _, err = cli(*audit, server.url)
        assert status == 2 and "runs in float32, so it cannot show the noise of bfloat16" in err
        status, out, _ = cli(*audit, server.url, "--tolerance", 1)
        assert status == 0 and "7 tokens (beyond the longest prompt" in out
        server.heeds_temperature = False
        assert "without SGLANG_RETURN_ORIGINAL_LOGPROB" in cli(*audit, server.url, "--tolerance", 1)[2]

        # An id that a real server lacks would kill it.
        server.bodies.clear()
        write_rows(rows, [{"prompt_ids": [300], "response_ids": [5], "logprobs": [-1.0]}])
        assert "has no id 300" in cli(*audit, server.url, "--tolerance", 1)[1] and not server.bodies
