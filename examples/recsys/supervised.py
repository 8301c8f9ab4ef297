"""The supervised start that both experiments share: a two-layer transformer over SID tokens.

It never sees a user's last two items. The last but one is for GRPO, and the last is held out.
"""

import asyncio
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast, logging

from rollgym import add_sid_tokens, make_env

HISTORY = 10
# Student's t at 95%, by the number of seeds.
T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}


def recsys(options, **more):
    return make_env(
        "recsys", catalog=options.catalog, think=False, template="{history}", history=HISTORY, **more
    )


def new_tokenizer(options):
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1}, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
    add_sid_tokens(tokenizer, options.catalog)
    return tokenizer


def weighted_loss(model, sequences, weights):
    """Each token's negative log-prob times its weight, summed."""
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    weight = pad_sequence([torch.tensor(row, dtype=torch.float) for row in weights], batch_first=True)[:, 1:]
    used = weight != 0
    logits = model.lm_head(model.model(ids[:, :-1], use_cache=False).last_hidden_state[used])
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:][used], reduction="none") @ weight[used]


def descend(optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


async def histories(options, tokenizer):
    """The ids of each user's items before the last two, and the number of levels in a SID."""
    spec = make_env(
        "recsys", catalog=options.catalog, split="validation", template="{history}", history=10_000
    )
    async with spec.open() as pool:
        texts = [(await pool.new().areset(task)).text for task in spec.read_tasks(options.sequences)]
    levels = texts[0].count("<") // texts[0].count("a_")
    return tokenizer(texts).input_ids, levels


def supervise(options, seed):
    """Train and save this seed's model, unless the folder has it from an earlier run."""
    if (options.out / f"supervised-{seed}" / "tokenizer.json").exists():
        return
    torch.manual_seed(seed)
    draws, tokenizer = random.Random(seed), new_tokenizer(options)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, tie_word_embeddings=True, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    whole, levels = asyncio.run(histories(options, tokenizer))
    stride = HISTORY * levels
    windows = [ids[at : at + stride + levels] for ids in whole for at in range(0, len(ids) - levels, stride)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    steps = options.epochs * -(-len(windows) // 64)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps + 1, pct_start=0.1)
    for _ in range(options.epochs):
        windows.sort(key=lambda ids: (len(ids), draws.random()))  # so that little is padding
        batches = [windows[at : at + 64] for at in range(0, len(windows), 64)]
        for batch in draws.sample(batches, len(batches)):
            weights = [[0] * levels + [1e-3] * (len(ids) - levels) for ids in batch]
            descend(optimizer, weighted_loss(model, batch, weights))
            schedule.step()
    for part in (model, tokenizer):
        part.save_pretrained(options.out / f"supervised-{seed}")


def load_supervised(options, seed):
    folder = options.out / f"supervised-{seed}"
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def one_quiet_thread():
    torch.set_num_threads(1)
    logging.disable_progress_bar()
