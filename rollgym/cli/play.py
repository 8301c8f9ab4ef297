"""rollgym play"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rollgym.cli.arguments import (
    Assignments,
    Calls,
    ColumnNames,
    EnvName,
    SkipBlankAnswers,
    column_names,
    count_option,
    env_spec,
)
from rollgym.cli.terminal import say
from rollgym.core.records import Limits
from rollgym.core.task import Task
from rollgym.envs.agent import refuse_agent
from rollgym.envs.generated import generates
from rollgym.envs.spec import is_mix
from rollgym.errors import InputError, RollgymError


def play(
    context: typer.Context,
    env: EnvName,
    tasks: Annotated[Path | None, Option(metavar="FILE", help="Play this file's first task.")] = None,
    task: Annotated[str | None, Option(metavar="ID", help="Play the task with this id or seed.")] = None,
    question: Annotated[str | None, Option(help="In place of a file.")] = None,
    answer: Annotated[str | None, Option(help="The right answer to --question.")] = None,
    tokenizer: Annotated[str, Option(help="A model's, to see its template and count its tokens.")] = "bytes",
    calls: Calls = "tags",
    max_turns: Annotated[int | None, count_option("By default 8.")] = None,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
    options: Assignments = None,
) -> None:
    """Type the model's turns yourself, and see what the environment makes of them."""
    from rollgym.cli.keyboard import KeyboardPolicy, narrated
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.routes import settle_routes
    from rollgym.rollout.trajectory import Trajectory

    spec = env_spec(context, env, options)
    if is_mix(spec) and tasks is None:
        raise InputError("a mix plays a task by its source, so give --tasks FILE")
    generated = tasks is None and question is None and generates(spec.env_class)
    if (tasks is None) == (question is None) and not generated:
        raise InputError("give either --tasks FILE, or --question with its --answer")
    chosen: Task | None
    if generated:
        [chosen] = spec.read_tasks([{"seed": task or 0}], columns=column_names(context, columns))
    elif tasks is None:
        chosen = spec.env_class.task_from_row({"question": question, "answer": answer}, 0)
    else:
        listed = spec.read_tasks(
            tasks, columns=column_names(context, columns), skip_blank_answers=skip_blank_answers
        )
        chosen = next((t for t in listed if task in (None, t.id, t.label)), None)
    if chosen is None:
        raise InputError(f"{tasks} has no task {task!r}")
    route = settle_routes(spec, Limits(turns=max_turns), calls).pick(chosen.source)
    refuse_agent(route.spec.env_class)
    bugs: list[Exception] = []

    async def by_hand() -> Trajectory:
        async with Engine(
            KeyboardPolicy(),
            narrated(route.spec, bugs),
            tokenizer=tokenizer,
            calls=route.calls,
            limits=route.limits,
        ) as engine:
            return await engine.run(chosen)

    episode = asyncio.run(by_hand())
    if episode.status == "aborted":
        raise RollgymError("the input ended before the episode did")
    say(
        f"\n{episode.status}{f' ({episode.reason})' if episode.reason else ''}, reward {episode.reward}",
        "bold green",
    )
    say("".join(f"  {name} {value:g}\n" for name, value in episode.metrics.items()).rstrip())
    say(f"  {episode.response_tokens} response tokens, {episode.sampled_tokens} of them trained on")
    if bugs or episode.status == "failed":
        raise RollgymError(
            "a tool raised an exception, which would stop a run" if bugs else "the episode failed"
        )
