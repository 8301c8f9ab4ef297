"""rollgym score"""

import asyncio
import json
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from rollgym.cli.arguments import (
    Assignments,
    Calls,
    ColumnNames,
    Config,
    EnvName,
    SkipBlankAnswers,
    TaskPaths,
    TemplateArgs,
    WritersTokenizer,
    assignments,
    column_names,
    count_option,
    env_spec,
)
from rollgym.core.ranges import mean_range, range_assumes, reward_bounds
from rollgym.errors import RollgymError


def score(
    context: typer.Context,
    env: EnvName,
    *,
    tasks: TaskPaths = None,
    responses: Annotated[Path, typer.Option(metavar="FILE", help='JSON lines of {"task_id", "response"}.')],
    max_turns: Annotated[int | None, count_option("Ignore later turns.")] = None,
    calls: Calls = "tags",
    tokenizer: WritersTokenizer = None,
    template_arg: TemplateArgs = None,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
    options: Assignments = None,
    config: Config = None,
) -> None:
    """Grade existing responses, with no model. Prints a JSON line for each."""
    from rollgym.analysis.score import score_responses, seeds_named_in

    spec = env_spec(context, env, options)
    listed = spec.read_tasks(
        tasks or seeds_named_in(responses, spec),
        columns=column_names(context, columns),
        skip_blank_answers=skip_blank_answers,
    )

    template_args = assignments(context, "--template-arg", template_arg, typed=True)

    async def print_scores() -> list[float | None]:
        rewards = []
        async with aclosing(
            score_responses(spec, listed, responses, max_turns, calls, tokenizer, template_args)
        ) as results:
            async for result in results:
                print(json.dumps(result), flush=True)
                rewards.append(result["reward"])
        return rewards

    rewards = asyncio.run(print_scores())
    if failed := rewards.count(None):
        raise RollgymError(
            f"{failed} responses could not be graded; see `error` on their lines. With them, the mean reward "
            f"could be {mean_range(rewards)}. {range_assumes(reward_bounds(rewards))}"
        )
