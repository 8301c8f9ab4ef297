"""rollgym run"""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Option

from rollgym.cli import scorer_flags as flags
from rollgym.cli.arguments import (
    Assignments,
    Calls,
    ColumnNames,
    Config,
    EnvName,
    SkipBlankAnswers,
    TaskPaths,
    TemplateArgs,
    assignments,
    column_names,
    count_option,
    env_spec,
)
from rollgym.cli.stopping import INTERRUPTED, stopped_by_signals
from rollgym.cli.terminal import complain, print_summary, progress_bar
from rollgym.core.records import Limits
from rollgym.errors import InputError, RollgymError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from rollgym.core.task import Task
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.ray.engine import RayEngine
    from rollgym.runs.summary import Summary


def run(
    context: typer.Context,
    env: EnvName,
    *,
    tasks: TaskPaths = None,
    policy: Annotated[
        str,
        Option(
            metavar="SPEC", help="SGLang URLs, vllm:URL, openai:URL, hf:MODEL, script:FILE or file.py:Class."
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")],
    model: Annotated[
        str | None, Option(metavar="NAME", help="For openai: and vllm:, where they serve several.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="By default, the model's own.")] = None,
    n: Annotated[int, count_option("Episodes for each task.", "-n")] = 1,
    limit: Annotated[int | None, count_option("Play only the first N tasks, or generate N.")] = None,
    subset: Annotated[int | None, count_option("Play N tasks, drawn by --seed.")] = None,
    concurrency: Annotated[int | None, count_option("Episodes at once: 512 a server, 16 for hf:.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default 1, or the preset's.")] = None,
    top_p: float = 1.0,
    top_k: Annotated[int | None, count_option("Sample among the N likeliest tokens.")] = None,
    max_turns: Annotated[int | None, count_option("Turns in an episode: 8, or 64 for an agent.")] = None,
    max_tokens: Annotated[int | None, count_option("Tokens in a response, observations included.")] = None,
    max_turn_tokens: Annotated[int | None, count_option("Tokens in one generation.")] = None,
    max_observation_tokens: Annotated[int | None, count_option("Tokens in one observation.")] = None,
    max_context: Annotated[int | None, count_option("Tokens in prompt and response together.")] = None,
    max_prompt_tokens: Annotated[int | None, count_option("Tokens in a prompt.")] = None,
    overlong: Annotated[
        str | None, Option(help="For a longer prompt: error, filter, or cut it left, right or middle.")
    ] = None,
    when_full: Annotated[
        str | None, Option(help="For a full context: truncate, or go on after drop_results or summarize.")
    ] = None,
    max_tool_seconds: Annotated[float | None, Option(help="Time for one tool call.")] = None,
    max_failures: Annotated[int, count_option("Stop after N failed episodes in a row.")] = 32,
    on_error: Annotated[str, Option(help="For an episode that raises: stop the run, or skip it.")] = "stop",
    max_episode_seconds: Annotated[float | None, Option(help="An episode that takes longer fails.")] = None,
    code_changed: Annotated[
        bool, Option("--code-changed", help="Resume although your environment or scorer was edited.")
    ] = False,
    patience: Annotated[float, Option(min=0, help="Seconds to keep retrying a server.")] = 60.0,
    calls: Calls = "tags",
    template_arg: TemplateArgs = None,
    device: Annotated[str | None, Option(help="For hf:. By default cuda, mps or cpu.")] = None,
    dtype: Annotated[str, Option(help="For hf:. float32, bfloat16 or float16.")] = "float32",
    scorer: flags.ScorerName = None,
    scorer_format: flags.ScorerFormatName = "chat",
    scorer_tokenizer: flags.ScorerTokenizer = None,
    scorer_weight: Annotated[float, Option(help="Its share of the reward, from 0 to 1.")] = 1.0,
    reduce: flags.Reduce = "min",
    step_separator: flags.StepSeparator = flags.BLANK_LINE,
    step_beam: Annotated[int | None, count_option("Search steps by the scorer, keeping N branches.")] = None,
    expand: Annotated[int, count_option("Next steps to try for each branch.")] = 4,
    shape: Annotated[
        list[str] | None,
        Option("--shape", metavar="SHAPE", help="A built-in or file.py:function that reshapes each reward."),
    ] = None,
    seed: int | None = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Play on this Ray cluster, or on auto or local.")
    ] = None,
    workers: Annotated[int | None, count_option("Ray actors. By default one a node, and at least 2.")] = None,
    worker_gpus: Annotated[float, Option(min=0, help="GPUs for each actor, for hf: or an encoder.")] = 0,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
    options: Assignments = None,
    config: Config = None,
) -> None:
    """Play episodes into a run folder. The same command again resumes."""
    from rollgym.policies.names import make_policy
    from rollgym.policies.policy import Sampling
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.faults.handling import Faults
    from rollgym.rollout.ray.engine import RayEngine

    if (workers or worker_gpus) and not ray:
        raise InputError("--workers and --worker-gpus are for --ray")
    spec = env_spec(context, env, options)
    engine = Engine(
        make_policy(policy, model=model, patience=patience, device=device, dtype=dtype),
        spec,
        tokenizer=tokenizer,
        limits=Limits(
            turns=max_turns,
            tokens=max_tokens,
            turn_tokens=max_turn_tokens,
            observation_tokens=max_observation_tokens,
            context=max_context,
            tool_seconds=max_tool_seconds,
            prompt_tokens=max_prompt_tokens,
            overlong=cast(Any, overlong),
            when_full=cast(Any, when_full),
        ),
        sampling=Sampling(temperature=temperature, top_p=top_p, top_k=top_k),
        calls=calls,
        template_args=assignments(context, "--template-arg", template_arg, typed=True),
        concurrency=concurrency,
        seed=seed,
        max_failures=max_failures,
        scorer=flags.make_scorer(
            scorer,
            scorer_format,
            reduce=reduce,
            tokenizer=scorer_tokenizer,
            device=device,
            dtype=dtype,
            patience=patience,
        ),
        scorer_weight=scorer_weight,
        step_separator=flags.unescaped(step_separator),
        step_beam=step_beam,
        expand=expand,
        faults=Faults(cast(Any, on_error), max_episode_seconds),
        shape=shape,
    )
    player = RayEngine(engine, ray, workers=workers, gpus=worker_gpus) if ray else engine
    summary = play(
        player,
        spec.read_tasks(
            tasks,
            columns=column_names(context, columns),
            skip_blank_answers=skip_blank_answers,
            limit=limit,
            subset=subset,
            seed=seed or 0,
        ),
        n,
        out,
        code_changed=code_changed,
    )
    print_summary(summary.to_dict())
    if summary.failed:
        raise RollgymError(
            f"{summary.failed} of {summary.episodes} episodes failed; the same command plays them again. "
            f"The last: {summary.last_failure}"
        )


def play(
    engine: "Engine | RayEngine", tasks: "Iterable[Task]", n: int, out: Path, *, code_changed: bool = False
) -> "Summary":
    from rollgym.runs.folder import RunFolder
    from rollgym.runs.runner import run_on_fast_loop, run_to_folder

    async def until_stopped(update: "Callable[[int, int, int], None]") -> "Summary":
        def show(summary: "Summary", total: int) -> None:
            update(summary.episodes, total, summary.failed)

        folder = RunFolder(out)
        playing = asyncio.create_task(
            run_to_folder(engine, tasks, n, folder, show, code_changed=code_changed)
        )
        with stopped_by_signals(playing, save=folder.finish):
            return await playing

    try:
        with progress_bar("episodes") as update:
            return run_on_fast_loop(until_stopped(update))
    except (KeyboardInterrupt, asyncio.CancelledError):
        complain(INTERRUPTED)
        raise typer.Exit(1) from None
    except SystemExit as error:  # from a task that user code started, or from its `connect`
        raise RuntimeError(f"sys.exit({error.code!r}) was called, so the run is unfinished") from error
