import json
from types import SimpleNamespace

import numpy as np
import pytest

from rollgym import InputError
from rollgym.core.text import fenced
from rollgym.trainers.verl import compute_score
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang
from tests.trainers.test_slime_contract import Sample, generate

ADD = "print(sum(map(int, input().split())))"
METHOD = (
    "class Solution:\n    def plus(self, a, b): return a + b\n    def add(self, a, b): return self.plus(a, b)"
)
TESTS = [{"input": "1 2\n", "output": "3\n"}, {"input": "7000 700\n", "output": "7700\n"}]
CALLS = [{"input": "1\n2", "output": "3", "testtype": "functional"}]


@pytest.mark.parametrize(
    "truth, code",
    [
        (json.dumps({"tests": json.dumps(TESTS)}), ADD),
        ({"inputs": np.array(["1 2"]), "outputs": np.array(["3"])}, ADD),
        (json.dumps(CALLS), METHOD),
        (json.dumps({"functional": "assert Solution().add(1, 2) == 3"}), METHOD),
    ],
)
def test_compute_score_needs_only_the_ground_truth(truth, code):
    right, wrong, empty = (
        compute_score("any", reply, truth, {"index": 0}, env="code")
        for reply in (fenced(code), fenced("print(None)"), "")
    )
    assert (right["score"], wrong["score"], empty["no_code"]) == (1, 0, 1)
    assert right.keys() == wrong.keys() == empty.keys()


def test_compute_score_refuses_a_row_without_tests():
    with pytest.raises(InputError, match="no tests"):
        compute_score("taco", fenced(ADD), "[]", None, env="code")


@pytest.mark.usefixtures("close_players")
@pytest.mark.parametrize("multi_turn", [False, True])
async def test_slime_plays_a_row_whose_label_holds_the_tests(smol, multi_turn):
    turns = [*[f"<test>{ADD}</test>junk"] * multi_turn, fenced(ADD)]
    with serve(FakeSGLang(smol, lambda body: smol.encode_text(turns.pop(0)))) as model:
        args = SimpleNamespace(
            rollgym={"env": "code", "options": {"multi_turn": multi_turn}},
            hf_checkpoint=smol,
            sglang_router_ip="127.0.0.1",
            sglang_router_port=model.url.rpartition(":")[2],
            n_samples_per_prompt=4,
            advantage_estimator="grpo",
            custom_reward_post_process_path="rollgym.trainers.slime.normalize_rewards",
        )
        sample = await generate(args, Sample("Add.\nInput\n1 2\nOutput\n3", label=json.dumps(TESTS)))
    response = zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True)
    masked = smol.decode([token for token, mask in response if not mask])
    assert (sample.status.value, sample.reward) == ("completed", 1)
    assert masked == "\n<result>Passed 1 of 1 example tests.</result>\n" * multi_turn
