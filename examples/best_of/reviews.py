"""Best-of-N with a real model and a real scorer, on a CPU.

    python examples/best_of/reviews.py out/reviews

distilgpt2 continues film reviews. The true reward counts words from two short, model-written lists. The
scorer, a sentiment classifier, knows nothing of those lists, so it is only a proxy, as reward models are.
"""

import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

from rollgym import Env, Observation, Turn

PRAISE = "good great best love loved fun beautiful amazing wonderful perfect excellent enjoy nice brilliant"
BLAME = "bad worst boring terrible awful poor dull stupid mess disappointing waste hate hated wrong not"


class Reviews(Env):
    async def areset(self, task, *, seed=None):
        return Observation(task.prompt, Turn(stop="\n", max_tokens=20))

    async def astep(self, action):
        return None

    async def agrade(self, actions):
        words = set(re.findall(r"[a-z]+", actions[-1].text.lower()))
        return float(len(words & set(PRAISE.split())) > len(words & set(BLAME.split())))


def rollgym(*arguments):
    subprocess.run([sys.executable, "-m", "rollgym", *map(str, arguments)], check=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    subjects = ("the film", "the acting", "the ending", "the music", "the story", "the sequel")
    openings = ("I thought {} was", "Honestly, {} is", "My review: {} was", "All in all, {} felt")
    rows = ({"prompt": opening.format(subject)} for opening, subject in product(openings, subjects))
    (out / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    run = (
        "run",
        f"{__file__}:Reviews",
        "--tasks",
        out / "tasks.jsonl",
        "--policy",
        "hf:distilbert/distilgpt2",
    )
    rollgym(*run, "--seed", 0, "-n", 16, "--out", out / "sampled", *sys.argv[2:])
    rollgym(*run, "--seed", 0, "--temperature", 0, "--out", out / "greedy", *sys.argv[2:])
    rollgym(
        *("best-of", out / "sampled", out / "greedy", "--scorer-format", "response"),
        *("--scorer", "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        *("--plot", out / "best-of.png", "--winners", out / "winners.jsonl"),
    )
