"""rollgym score"""

import asyncio
import json
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from rollgym.cli.arguments import (
    ColumnNames,
    SkipBlankAnswers,
    TaskPaths,
    column_names,
)
from rollgym.cli.settings import takes_settings
from rollgym.core.ranges import mean_range, range_assumes, reward_bounds
from rollgym.core.settings import Settings
from rollgym.envs.spec import EnvSpec
from rollgym.errors import RollgymError


@takes_settings("grading")
def score(
    context: typer.Context,
    spec: EnvSpec,
    settings: Settings,
    *,
    tasks: TaskPaths = None,
    responses: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Rows with a `task_id`, a `response` and, if several sources use that id, a `source`. "
            "A response is a list of turns, or one text that is split at the stop tags.",
        ),
    ],
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
) -> None:
    """Grade existing responses, with no model. Prints a JSON line for each."""
    from rollgym.analysis.score import score_responses, seeds_named_in

    listed = spec.read_tasks(
        tasks or seeds_named_in(responses, spec),
        columns=column_names(context, columns),
        skip_blank_answers=skip_blank_answers,
    )

    async def print_scores() -> list[float | None]:
        rewards = []
        async with aclosing(score_responses(spec, settings, listed, responses)) as results:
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
