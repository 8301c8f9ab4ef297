"""rollgym best-of"""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from rollgym.cli import scorer_flags as flags
from rollgym.cli.terminal import complain, print_counts, progress_bar, say
from rollgym.envs.spec import make_env
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.runs.best_of import Point, Rival
    from rollgym.runs.candidates import Group, Key
    from rollgym.scorers.scorer import Scorer


def best_of(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder with several episodes a task.")],
    others: Annotated[
        list[Path] | None, Argument(metavar="[OTHER]...", help="Runs to show beside it.")
    ] = None,
    scorer: flags.ScorerName = None,
    scorer_format: flags.ScorerFormatName = "chat",
    scorer_tokenizer: flags.ScorerTokenizer = None,
    reduce: flags.Reduce = "min",
    step_separator: flags.StepSeparator = flags.BLANK_LINE,
    device: Annotated[str | None, Option(help="For hf:. By default cuda, mps or cpu.")] = None,
    dtype: Annotated[str, Option(help="For hf:. float32, bfloat16 or float16.")] = "float32",
    env: Annotated[str | None, Option(help="An environment to say which answers are the same.")] = None,
    seed: Annotated[int, Option(help="For the subsets that vote.")] = 0,
    plot: Annotated[Path | None, Option(metavar="FILE", help="A .png, .svg or .pdf to draw.")] = None,
    winners: Annotated[
        Path | None, Option(metavar="FILE", help="Write each task's pick, as `export` does.")
    ] = None,
    rule: Annotated[str, Option(help="For --winners: best, majority or weighted.")] = "best",
    as_json: Annotated[bool, Option("--json", help="Print the figures as one object.")] = False,
) -> None:
    """Show true reward against N, for picking by a scorer and by votes."""
    from rollgym.rollout.selection import RULES, check_rule
    from rollgym.runs.best_of import curve, rival
    from rollgym.runs.best_of_plot import check_plot, draw
    from rollgym.runs.candidates import graded_records, read_samples
    from rollgym.runs.export import write_examples
    from rollgym.runs.report.contents import plain

    if plot:
        check_plot(plot)
    settings = {"reduce": reduce, "tokenizer": scorer_tokenizer, "device": device, "dtype": dtype}
    judge = flags.make_scorer(scorer, scorer_format, **settings)
    theirs = {str(other): asyncio.run(read_samples(other)) for other in others or ()}
    groups = asyncio.run(_read_groups(folder, judge, flags.unescaped(step_separator), env))
    samples = [sample for group in groups.values() for sample in group.samples]
    scored = all(sample.score is not None for sample in samples)
    answered = any(sample.answer is not None for sample in samples)
    if winners:
        check_rule(rule, scored=scored)
    usable = {"best": scored, "majority": answered, "weighted": scored and answered}
    if winners and rule != "best" and not answered:
        raise InputError(f"the rule {rule!r} needs answers to vote on, and {folder} has none")
    size = max(len(group.samples) for group in groups.values())
    whole = {key: group for key, group in groups.items() if len(group.samples) == size}
    points = curve(whole, [name for name in RULES if usable[name]], seed)
    rivals = [rival(name, run, whole) for name, run in theirs.items()]
    counts = {
        "tasks": len(whole),
        "incomplete_tasks": len(groups) - len(whole),
        "overlong": sum(sample.overlong for sample in samples),
    }
    if as_json:
        print(json.dumps({**counts, "points": plain(points), "others": plain(rivals)}))
    else:
        _print(points, rivals, counts)
    if plot:
        draw(points, rivals, plot)
    if winners:
        picks = {(*key, g.pick(cast(Any, rule), range(len(g.samples))).number) for key, g in groups.items()}
        count = write_examples(
            (record for record in graded_records(folder) if record.key in picks), winners, ("ids", "messages")
        )
        complain(f"wrote {count} winners to {winners}")


async def _read_groups(
    folder: Path, scorer: "Scorer | None", separator: str, env: str | None
) -> "dict[Key, Group]":
    from rollgym.runs.candidates import read_samples, to_group
    from rollgym.runs.folder import read_settings
    from rollgym.runs.score_cache import ScoreCache

    async def same_text(first: str, second: str) -> bool:
        return first == second

    # A run folder may come from anyone, so it never chooses code to load.
    env = env or ("math" if read_settings(folder).get("settings", {}).get("env") == "math" else None)
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(make_env(env).open(scoring=True)) if env else None
        cache = ScoreCache(folder, await stack.enter_async_context(scorer)) if scorer else None
        with progress_bar("scored") as update:
            samples = await read_samples(folder, cache, separator, lambda done: update(done, None, 0))
        if cache:
            complain(f"scored {cache.scored} transcripts that were not in the cache")
        same = pool.new().same_answer if pool else same_text
        return {key: await to_group(group, same) for key, group in samples.items()}


def _print(points: "list[Point]", rivals: "list[Rival]", counts: dict[str, int]) -> None:
    print_counts("N", [(str(point.n), point.rewards) for point in points])
    costs = [{"scorer's_score": p.score, "tokens": round(p.tokens), "KL_bound": p.kl} for p in points]
    print_counts("N", [(str(point.n), cost) for point, cost in zip(points, costs, strict=True)])
    if rivals:
        columns = [
            {"tasks": r.tasks, "reward": r.reward, "gain_over N=1": r.gain, "tokens": round(r.tokens)}
            for r in rivals
        ]
        print_counts("other run", [(r.name, row) for r, row in zip(rivals, columns, strict=True)])
    say(f"True reward over {counts['tasks']} tasks, with 95% intervals.")
    if counts["incomplete_tasks"]:
        say(f"Left out: {counts['incomplete_tasks']} tasks with failed or missing episodes.", "yellow")
    if counts["overlong"]:
        say(f"The scorer's input was cut for {counts['overlong']} episodes.", "yellow")
