"""rollgym demo"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rollgym.cli.audit import print_audit
from rollgym.cli.run import play
from rollgym.cli.terminal import console, printable, say
from rollgym.core.settings import Limits
from rollgym.envs.spec import make_env
from rollgym.errors import RollgymError

if TYPE_CHECKING:
    from rollgym.rollout.trajectory import Trajectory

DATA = Path(__file__).parent / "demo_data"


def demo(
    model: Annotated[
        str, Option(help="A chat model's name or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the run in this folder.")] = None,
) -> None:
    """Play search-r1 on bundled data with a small local model, then audit the run."""
    from rollgym.analysis.audit.folder import audit_folder
    from rollgym.analysis.audit.options import LogprobOptions
    from rollgym.core.settings import Sampling
    from rollgym.rollout.engine import Engine
    from rollgym.runs.folder import read_episodes

    spec = make_env("search-r1", retriever=DATA / "corpus.jsonl", top_k=1, examples=3)
    tasks = list(spec.read_tasks(DATA / "questions.jsonl"))
    limits = Limits(turns=3, turn_tokens=64)
    engine = Engine(f"hf:{model}", spec, limits=limits, sampling=Sampling(temperature=0.5), seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        summary = play(engine, tasks, 1, folder)
        if summary.failed:
            raise RollgymError(f"{summary.failed} episodes failed: {summary.last_failure}")
        episodes = list(read_episodes(folder))
        best = max(
            episodes, key=lambda e: (e.metrics["gold_retrieved"], e.reward, e.metrics["f1"], e.task_id)
        )
        task = next(task for task in tasks if task.id == best.task_id)
        right = sum(episode.reward == 1 for episode in episodes)
        say(f"\n{model} answered {right} of {len(episodes)} questions. Its best episode:\n")
        say(f"Question: {task.prompt}\n", "bold")
        _print_by_mask(best)
        say(f"\ngold answer: {task.answer[0]}   reward: {best.reward}\n")
        print_audit(audit_folder(folder, LogprobOptions(model)))


def _print_by_mask(episode: "Trajectory") -> None:
    # The margin says what the colour does, for output that has none.
    for segment in episode.segments:
        mask = int(segment.origin == "policy")
        for line in segment.text.strip("\n").split("\n"):
            console().print(f"  mask {mask} | {printable(line)}", style="green" if mask else "bright_black")
