"""Recognises runs that evaluate checkpoints of one training, and finds the step of each."""

import re
from collections.abc import Sequence

from rollgym.analysis.report.reading import LoadedRun

# As verl, slime and TRL name their checkpoints: global_step_100, iter_0000100, checkpoint-100.
_STEP = re.compile(r"(?<![a-z])(?:steps?|checkpoint|ckpt|iter(?:ation)?|epoch)[-_=/ ]?(\d{1,12})(?![\da-z])")


def checkpoint_steps(runs: Sequence[LoadedRun]) -> list[int] | None:
    """The steps that the runs' folders name, or else their models. None if they are no such series."""
    if any(episode.step is not None for run in runs for episode in run.episodes):
        return None
    folders = [run.folder.resolve() for run in runs]
    numbered = [f"step {folder.name}" if folder.name.isdecimal() else folder.name for folder in folders]
    models = [run.description.known.model if run.description else "" for run in runs]
    return _series(numbered) or _series(models) or _series([run.name for run in runs])


def _series(names: list[str]) -> list[int] | None:
    found = [_STEP.findall(name.lower()) for name in names]
    if sum(map(bool, found)) < 2 or not all(found[1:]):
        return None
    # A first run that names no step is the model before training.
    steps = [int(numbers[-1]) if numbers else 0 for numbers in found]
    return steps if len(set(steps)) == len(steps) else None
