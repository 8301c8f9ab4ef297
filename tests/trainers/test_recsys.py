import json
from types import SimpleNamespace

import pytest

from tests.support.recsys import onerec_row, sid, sid_tokenizer, write_catalog
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang
from tests.trainers.test_slime_contract import Sample, generate


@pytest.mark.usefixtures("close_players")
@pytest.mark.parametrize("labelled", [False, True])
async def test_slime_plays_an_onerec_row_without_showing_its_target(tmp_path, labelled):
    tokenizer = sid_tokenizer(write_catalog(tmp_path))
    turns = ["<think>hm</think>junk", sid(1, 2, 9)]
    messages = json.loads(onerec_row()["messages"])
    sample = (
        Sample(messages[:-1], label=sid(1, 2, 3, marked=True)) if labelled else Sample(messages, label=None)
    )
    with serve(FakeSGLang(tokenizer, lambda body: tokenizer.encode([(turns.pop(0), True)]))) as model:
        del model.routes["/get_model_info"]  # which names another tokenizer
        args = SimpleNamespace(
            rollgym={"env": "recsys"},
            hf_checkpoint=tokenizer,
            sglang_router_ip="127.0.0.1",
            sglang_router_port=model.url.rpartition(":")[2],
            n_samples_per_prompt=4,
            advantage_estimator="grpo",
        )
        sample = await generate(args, sample)
    assert (sample.status.value, sample.reward) == ("completed", pytest.approx(0.6))
    assert sample.loss_mask[-6:] == [1, 0, 0, 1, 1, 1]
    assert "<s_c_3><|sid_end|><|im_end|>\n<|im_start|>assistant\n<think>" in tokenizer.decode(sample.tokens)
    assert sid(1, 2, 3) not in tokenizer.decode(sample.tokens)
