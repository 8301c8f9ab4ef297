"""rollgym best-of"""

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli import arguments as flags
from rollgym.cli.terminal import complain, print_counts, progress_bar, say
from rollgym.core.reading_settings import DECLARED, read_settings, unescaped
from rollgym.core.settings import RUN
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.analysis.best_of.curve import OtherRun, Point


def best_of(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder with several episodes a task.")],
    others: Annotated[
        list[Path] | None,
        Argument(metavar="[OTHER]...", help="Runs to compare with it, on the tasks that they share."),
    ] = None,
    scorer: Annotated[str | None, Option(metavar="SPEC", help=DECLARED["scorer"].about.help)] = None,
    scorer_format: flags.ScorerFormatName = None,
    scorer_tokenizer: flags.ScorerTokenizer = None,
    reduce: flags.Reduce = None,
    step_separator: Annotated[str | None, Option(help=DECLARED["step_separator"].about.help)] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    reuse_scores: Annotated[
        bool,
        Option("--reuse-scores", help="Take the cached scores, since the scorer and its data are unchanged."),
    ] = False,
    env: Annotated[str | None, Option(help="The environment whose same_answer compares answers.")] = None,
    seed: Annotated[int, Option(help="Draws the subsets that vote, where there are over 128.")] = 0,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the curves in a .png, .svg or .pdf. Needs the plot extra."),
    ] = None,
    winners: Annotated[
        Path | None,
        Option(metavar="FILE", help="Export each task's pick, right or wrong, with ids and messages."),
    ] = None,
    rule: Annotated[str, Option(help="For --winners: best, majority or weighted.")] = "best",
    as_json: Annotated[bool, Option("--json", help="Print the figures as one JSON object.")] = False,
) -> None:
    """Show true reward against N, for picking by a scorer and by votes.

    A second table gives the mean score of the scorer's picks, the tokens sampled for one pick, and the KL
    bound.
    """
    from rollgym.analysis.best_of.candidates import read_candidates, read_groups
    from rollgym.analysis.best_of.curve import analyse, check_plot, draw, picked_records
    from rollgym.analysis.figures import json_form
    from rollgym.runs.export import write_examples
    from rollgym.runs.output import check_output
    from rollgym.scorers.scorer import make_scorer

    for output in filter(None, (plot, winners)):
        check_output(output, (scorer, scorer_format, env), runs=[folder, *(others or ())])
    if plot:
        check_plot(plot)
    arguments = flags.scorer_arguments(scorer, scorer_format, scorer_tokenizer, reduce)
    flags.share_out(flags.only_given(device=device, dtype=dtype), "", arguments)
    reward_model = make_scorer(arguments or None)
    separator = unescaped(
        read_settings({"scorer": scorer, "step_separator": step_separator}, RUN).step_separator
    )
    if reuse_scores and not reward_model:
        raise InputError("--reuse-scores needs the --scorer that made them")
    theirs = {str(other): asyncio.run(read_candidates(other)) for other in others or ()}
    with progress_bar("scored") as update:
        groups, fresh = asyncio.run(
            read_groups(
                folder, reward_model, separator, env, lambda n: update(n, None, 0), reuse_scores=reuse_scores
            )
        )
    if reward_model:
        complain(f"scored {fresh} transcripts that were not in the cache")
    picked = list(picked_records(folder, groups, rule)) if winners else []
    points, other_runs, counts = analyse(groups, theirs, seed)
    if as_json:
        print(json.dumps({**counts, "points": json_form(points), "others": json_form(other_runs)}))
    else:
        _print(points, other_runs, counts)
    if plot:
        draw(points, other_runs, plot)
    if winners:
        count = write_examples(lambda: picked, winners, ("ids", "messages")).episodes
        complain(f"wrote {count} winners to {winners}")


def _print(points: "list[Point]", other_runs: "list[OtherRun]", counts: dict[str, int]) -> None:
    print_counts("N", [(str(point.n), point.rewards) for point in points])
    costs = [
        (str(point.n), {"scorer's_score": point.score, "tokens": round(point.tokens), "KL_bound": point.kl})
        for point in points
    ]
    print_counts("N", costs)
    if other_runs:
        rows = [
            (
                run.name,
                {
                    "tasks": run.tasks,
                    "reward": run.reward,
                    "gain_over N=1": run.gain,
                    "tokens": round(run.tokens),
                },
            )
            for run in other_runs
        ]
        print_counts("other run", rows)
    say(f"True reward over {counts['tasks']} tasks, with 95% intervals.")
    if counts["incomplete_tasks"]:
        say(f"Left out: {counts['incomplete_tasks']} tasks with failed or missing episodes.", "yellow")
    if counts["overlong"]:
        say(f"The scorer's input was cut for {counts['overlong']} episodes.", "yellow")
