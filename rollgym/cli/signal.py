"""rollgym signal"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from rollgym.cli.arguments import count_option
from rollgym.cli.terminal import print_counts, say
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.analysis.signal import Signals


def signal(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder with several episodes a task.")],
    prompts: Annotated[int, count_option("Prompts in a training step.")] = 8,
) -> None:
    """Show what a run could teach: flat groups and noise, with each metric as the reward."""
    from rollgym.analysis.signal import measure
    from rollgym.runs.folder import read_episodes

    measured = measure(read_episodes(folder))
    if not measured.groups:
        raise InputError(f"{folder} holds no episodes to train on: all are failed, masked or for validation")
    # A mix's environments differ in their metrics, and one may teach nothing while the others hide that.
    environments = sorted({record.environment for record in read_episodes(folder) if record.environment})
    if len(environments) > 1:
        for name in environments:
            own = measure(record for record in read_episodes(folder) if record.environment == name)
            if own.groups:
                say(f"environment {name}", "bold")
                _print(own, prompts)
                say("")
        say("all environments", "bold")
    _print(measured, prompts)


def _print(measured: "Signals", prompts: int) -> None:
    from rollgym.envs.recsys.reward import RANK_AWARE

    groups, lone, signals = measured
    width = measured.ranking_width
    is_distinct = width is not None and RANK_AWARE in signals
    rows = []
    for name, found in signals.items():
        # A baseline is the same for every sample, and so is the ranking that a distinct group shares.
        if name.startswith(("repeat/", "popular/")) or (is_distinct and "@" in name):
            continue
        cells = {
            "mean": found.mean,
            "flat_groups": found.flat,
            f"noise at_{prompts} prompts": found.noise(prompts),
        }
        rows.append((name, cells))
    print_counts("as the reward", rows)
    reward = signals["reward"]
    if width and width > 1 and not is_distinct:
        missed = 1 - signals[f"pass@{width}"].mean
        say(
            f"Each episode holds a beam of {width}. As groups, {missed:.0%} of the beams would give no "
            f"gradient under the reward exact or {RANK_AWARE}: they hold no target."
        )
        say(f"To compare all rewards on such groups, run with --set group={width} -n {width}, and no beam.")
    elif lone:
        say(f"{lone} of {groups} groups have one episode, and so no advantage.")
    if reward.flat is not None:
        say(f"{reward.flat:.0%} of {groups - lone} groups give no gradient: their samples all earn the same.")
    if noise := reward.noise(prompts):
        say(f"By chance alone, a step of {prompts} prompts averages {reward.mean:.3f} ± {noise:.3f}.")
    if {"valid", "copied", "target_in_thought"} <= signals.keys():
        valid, copied, quoted = (signals[name].mean for name in ("valid", "copied", "target_in_thought"))
        say(f"{1 - valid:.0%} of SIDs are invalid or missing, and {copied:.0%} are copied from the history.")
        say(f"{quoted:.0%} of episodes name a target inside the thought.")
