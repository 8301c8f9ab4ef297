"""The audit under a GPU's kernels, on small models that are trained here, so that none is downloaded.

python -m benchmarks.audit_gpu train DIR [--kind qwen3_moe]
python -m benchmarks.audit_gpu clean DIR [--precision float16]
python -m benchmarks.audit_gpu stale DIR
python -m benchmarks.audit_gpu memory DIR

`train` writes DIR/model, which benchmarks.audit can take too.
"""

import argparse
import json
import random
import sysconfig
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollgym.analysis.audit.logprobs.comparison import SampledToken
from rollgym.analysis.audit.logprobs.local import LocalReference
from rollgym.analysis.audit.options import LogprobOptions
from rollgym.analysis.audit.outside import audit_file
from rollgym.policies.hf.loading import load_model

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
#: After the model is saved, it is trained on at this rate, and saved again after each of these steps.
LATER_RATE, LATER_STEPS = 1e-6, (1, 4, 16, 64, 256)
#: Temperature and top-k. Picking among the likeliest tokens is the hardest case for the noise tests.
SAMPLINGS = ((1.0, None), (0.6, 20), (1.0, 1))


def read_text(tokenizer):
    """The ids of the Python source that is installed here."""
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    texts = [file.read_text(errors="replace")[:20_000] for file in random.Random(0).sample(files, 6000)]
    return torch.tensor([token for ids in tokenizer(texts).input_ids for token in ids], device="cuda")


def train(given):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer)
    text = read_text(tokenizer)
    sizes = SIZES if given.kind == "llama" else SIZES | EXPERTS
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(given.kind, **sizes, **ids)).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def step(rate):
        optimiser.param_groups[0]["lr"] = rate
        batch = text[torch.randint(len(text) - 512, (32, 1)) + torch.arange(512)]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    def save(name):
        weights = {key: value.bfloat16() for key, value in model.state_dict().items() if "lm_head" not in key}
        model.save_pretrained(given.folder / name, state_dict=weights)
        tokenizer.save_pretrained(given.folder / name)

    started, steps = time.monotonic(), 0
    while (done := (time.monotonic() - started) / given.seconds) < 1:
        loss = step(1.5e-3 * min(10 * done + 0.01, 1.02 - done))
        steps += 1
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, {steps} steps, loss {loss:.2f}", flush=True)
    save("model")
    torch.save(text[torch.randint(len(text) - 64, (256, 1)) + torch.arange(64)], given.folder / "prompts.pt")
    for number in range(1, LATER_STEPS[-1] + 1 if given.kind == "llama" else 0):
        step(LATER_RATE)
        if number in LATER_STEPS:
            save(f"after-{number}")


@torch.inference_mode()
def write_rollouts(path, model, prompts, temperature, top_k, length=384):
    """Sample as a trainer's own loop does: in one left-padded batch, with a cache."""
    torch.manual_seed(0)
    padding = torch.arange(len(prompts), device="cuda")[:, None] % 32
    attention = (torch.arange(prompts.shape[1], device="cuda") >= padding).long()
    ids = fed = prompts * attention
    cache, logprobs = None, []
    for _ in range(length):
        positions = (attention.cumsum(1) - 1).clamp(min=0)[:, -fed.shape[1] :]
        output = model(fed, attention, positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, every = output.past_key_values, (output.logits[:, -1].float() / temperature).log_softmax(-1)
        likeliest = every.topk(top_k or every.shape[1], sorted=False)
        fed = likeliest.indices.gather(1, likeliest.values.exp().multinomial(1))
        logprobs.append(every.gather(1, fed))
        ids, attention = torch.cat([ids, fed], 1), torch.cat([attention, torch.ones_like(fed)], 1)
    rows = zip(ids.tolist(), attention.tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
    names = ("input_ids", "attention_mask", "logprobs")
    lines = (dict(zip(names, row, strict=True), response_length=length) for row in rows)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def show(label, path, temperature, options):
    result = audit_file(path, options, stops=["</never>"], temperature=temperature)
    failures = {fault.name: tally.episodes for fault, tally in result.faults.items()}
    verdict = f"FAILS {failures}: {result.diagnosis}" if result.failed else "passes"
    print(f"{label}: {result.episodes} episodes, {result.recomputed} tokens: {verdict}")
    print(f"  {result.noise}\n  {result.statistics}", flush=True)


def clean(given):
    """Every failure here is a false alarm."""
    name = str(given.folder / "model")
    model, prompts = load_model(name, "cuda", given.precision), torch.load(given.folder / "prompts.pt")
    for temperature, top_k in SAMPLINGS:
        path = given.folder / f"{given.precision}-{temperature}-{top_k}.jsonl"
        write_rollouts(path, model, prompts, temperature, top_k)
        label = f"{given.precision}, temperature {temperature}, top-k {top_k}"
        show(label, path, temperature, LogprobOptions(name, "cuda", given.precision))
        show("  on the CPU", path, temperature, LogprobOptions(name, "cpu", given.precision, sample=6))


def stale(given):
    """How many steps of training it takes until the audit sees other weights."""
    model = load_model(str(given.folder / "model"), "cuda", given.precision)
    path = given.folder / "stale.jsonl"
    write_rollouts(path, model, torch.load(given.folder / "prompts.pt")[:16], 1.0, None)
    for steps in LATER_STEPS:
        later = str(given.folder / f"after-{steps}")
        show(f"{steps} steps later", path, 1.0, LogprobOptions(later, "cuda", given.precision))


def memory(given):
    """The peak beyond the weights, for one sequence that is all sampled tokens."""
    name = str(given.folder / "model")
    reference = LocalReference(load_model(name, "cuda"), load_model(name, "cuda", given.precision))
    for length in (2048, 8192, 32768):
        response = torch.randint(reference.id_limit, (length,)).tolist()
        tokens = [SampledToken(position, token, 0.0, 1.0, ()) for position, token in enumerate(response)]
        torch.cuda.reset_peak_memory_stats()
        weights = torch.cuda.memory_allocated()
        reference.compare([1], response, tokens)
        print(f"{length} tokens: {(torch.cuda.max_memory_allocated() - weights) / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (train, clean, stale, memory)}
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--kind", default="llama", choices=["llama", "qwen3_moe"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    commands[arguments.command](arguments)
