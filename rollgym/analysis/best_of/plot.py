"""Draws reward against N."""

from collections.abc import Sequence
from pathlib import Path

from rollgym.analysis.best_of.curve import Point, Rival
from rollgym.errors import InputError, require_extra

_NAMES = {"best": "best score", "majority": "majority vote", "weighted": "weighted vote", "oracle": "oracle"}


def check_plot(path: Path) -> None:
    require_extra("plot", "matplotlib", "A plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")


def draw(points: Sequence[Point], rivals: Sequence[Rival], path: Path) -> None:
    from matplotlib.figure import Figure

    scored = points[0].score is not None
    figure = Figure(figsize=(10 if scored else 6, 4), layout="constrained")
    reward, *others = figure.subplots(1, 1 + scored, squeeze=False)[0]
    ns = [point.n for point in points]
    for rule in points[0].rewards:
        means, lows, highs = zip(*(point.rewards[rule] for point in points), strict=True)
        style = {"color": "grey", "linestyle": ":"} if rule == "oracle" else {"marker": "o"}
        [line] = reward.plot(ns, means, label=_NAMES[rule], **style)
        if None not in lows:
            reward.fill_between(ns, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    for number, (name, _, (mean, low, high), *_) in enumerate(rivals, 3):
        # A name with dollar signs is no formula.
        reward.axhline(mean, color=f"C{number}", linestyle="--", label=f"run {name}".replace("$", r"\$"))
        if low is not None and high is not None:
            reward.axhspan(low, high, color=f"C{number}", alpha=0.08, linewidth=0)
    reward.set(title="True reward, with 95% intervals")
    reward.legend(frameon=False)
    for own in others:
        own.plot(ns, [point.score or 0.0 for point in points], marker="o")
        own.set(title="The scorer's score of its pick")
    for axes in (reward, *others):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ns, [f"{point.n}\n{point.kl:.2f}" for point in points])
        axes.set(xlabel="N, and the bound on KL in nats")
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
