"""Does verl's real trainer learn search-r1 through rollgym? Run by `make benchmark-verl`.

A tiny model is first shown two guesses for each episode that searches and answers. GRPO must bring out the
rarer habit. Each seed has its own model, order of rows and samples, and the seeds take turns among verl's
trainers.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tests.installed.verl_cpu.launch import ACTOR, MODES, ROLLOUT, example_loop, launch
from tests.installed.verl_cpu.model import save_model, write_rows
from tests.support import CORPUS
from tests.support.network import loopback_only

STEPS = 20


def train(seed: int, trainer: str, folder: Path) -> list[dict[str, float]]:
    model = save_model(folder / "model", seed, wrong_copies=2)
    write_rows(folder / "train.parquet", ["nq"], copies=12)
    write_rows(folder / "test.parquet", ["nq"], copies=1)
    loop = example_loop("agent_loops.yaml") | {"options": {"retriever": str(CORPUS), "top_k": 1}}
    overrides = [
        *MODES[trainer],
        *(f"trainer.total_training_steps={STEPS}", "trainer.val_before_train=False", "trainer.test_freq=-1"),
        *(f"data.seed={seed}", f"{ROLLOUT}.seed={seed}", f"{ACTOR}.optim.lr=5e-4"),
    ]
    run = launch("train.sh", folder, model, loop, *overrides)
    if run.status:
        sys.exit(run.output[-5000:])
    return list(run.steps.values())


def main() -> None:
    if not loopback_only():
        sys.exit("run make benchmark-verl")
    for seed in map(int, sys.argv[1:] or range(3)):
        trainer = list(MODES)[seed % len(MODES)]
        with tempfile.TemporaryDirectory() as folder:
            steps = train(seed, trainer, Path(folder))
        print(f"seed {seed}, {trainer}: reward by step", *(f"{step['rollgym/reward']:.2f}" for step in steps))
        for name in ("reward", "searches"):
            first, last = (
                fmean(step[f"rollgym/{name}"] for step in part) for part in (steps[:4], steps[-4:])
            )
            print(f"  {name}: {first:.2f} in the first four steps, {last:.2f} in the last four")
        difference = max(step["rollout_corr/log_ppl_abs_diff"] for step in steps)
        print(f"  largest log_ppl_abs_diff: {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
