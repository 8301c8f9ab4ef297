"""Draws reward against N."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollgym.analysis.best_of.curve import OtherRun, Point
from rollgym.errors import InputError, require_extra

_NAMES = {"best": "best score", "majority": "majority vote", "weighted": "weighted vote", "oracle": "oracle"}


def check_plot(path: Path) -> None:
    require_extra("plot", "matplotlib", "A plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")


def draw(points: Sequence[Point], others: Sequence[OtherRun], path: Path) -> None:
    """Draw the true reward, and beside it the scorer's score if there is one."""
    from matplotlib.figure import Figure

    scored = points[0].score is not None
    figure = Figure(figsize=(10 if scored else 6, 4), layout="constrained")
    panels = figure.subplots(1, 2 if scored else 1, squeeze=False)[0]
    ns = [point.n for point in points]
    _draw_rewards(panels[0], points, others)
    if scored:
        panels[1].plot(ns, [point.score or 0.0 for point in points], marker="o")
        panels[1].set(title="The scorer's score of its pick")
    for axes in panels:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ns, [f"{point.n}\n{point.kl:.2f}" for point in points])
        axes.set(xlabel="N, and the bound on KL in nats")
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_rewards(axes: Any, points: Sequence[Point], others: Sequence[OtherRun]) -> None:
    ns = [point.n for point in points]
    for rule in points[0].rewards:
        means, lows, highs = zip(*(point.rewards[rule] for point in points), strict=True)
        style = {"color": "grey", "linestyle": ":"} if rule == "oracle" else {"marker": "o"}
        [line] = axes.plot(ns, means, label=_NAMES[rule], **style)
        if None not in lows:
            axes.fill_between(ns, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    # The first three colours are the rules'.
    for number, other in enumerate(others, 3):
        mean, low, high = other.reward
        label = f"run {other.name}".replace("$", r"\$")  # a name with dollar signs is no formula
        axes.axhline(mean, color=f"C{number}", linestyle="--", label=label)
        if low is not None and high is not None:
            axes.axhspan(low, high, color=f"C{number}", alpha=0.08, linewidth=0)
    axes.set(title="True reward, with 95% intervals")
    axes.legend(frameon=False)
