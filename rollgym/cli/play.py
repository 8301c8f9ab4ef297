"""rollgym play"""

import asyncio
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Option

from rollgym.cli.arguments import ColumnNames, SkipBlankAnswers, column_names
from rollgym.cli.settings import takes_settings
from rollgym.cli.terminal import say
from rollgym.core.settings import Settings
from rollgym.core.task import Task
from rollgym.envs.agent.env import refuse_agent
from rollgym.envs.generated import generates
from rollgym.envs.spec import EnvSpec, MixSpec
from rollgym.errors import InputError, RollgymError


@takes_settings("play")
def play(
    context: typer.Context,
    spec: EnvSpec,
    settings: Settings,
    tasks: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A data file, folder or glob, on disk or at an hf:// address. Its first task is played, "
            "unless --task names another.",
        ),
    ] = None,
    task: Annotated[str | None, Option(metavar="ID", help="Play the task with this id or seed.")] = None,
    question: Annotated[str | None, Option(help="A question to play, in place of --tasks.")] = None,
    answer: Annotated[str | None, Option(help="The right answer to --question.")] = None,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
) -> None:
    """Type the model's turns yourself, and see what the environment makes of them."""
    from rollgym.cli.keyboard import KeyboardPolicy, narrated
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.routes import settle_routes
    from rollgym.rollout.trajectory import Trajectory

    if isinstance(spec, MixSpec) and tasks is None:
        raise InputError("a mix plays a task by its source, so give --tasks FILE")
    generated = tasks is None and question is None and generates(spec.env_class)
    if (tasks is None) == (question is None) and not generated:
        raise InputError("give either --tasks FILE, or --question with its --answer")
    if answer is not None and question is None:
        raise InputError("--answer is for --question; a task of a file has its own")
    if task is not None and question is not None:
        raise InputError("--task picks from --tasks, so it has no effect with --question")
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
    route = settle_routes(spec, settings).pick(chosen.source)
    refuse_agent(route.spec.env_class)
    bugs: list[Exception] = []

    async def by_hand() -> Trajectory:
        own = replace(
            settings,
            tokenizer=settings.tokenizer or "bytes",
            calls=route.calls,
            limits=route.limits,
            shape=route.shape,
        )
        async with Engine.of(KeyboardPolicy(), narrated(route.spec, bugs), own) as engine:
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
