"""rollgym run"""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace
from typer import Option

from rollgym.cli import arguments as flags
from rollgym.cli.arguments import (
    ColumnNames,
    SkipBlankAnswers,
    TaskPaths,
    column_names,
    count_option,
)
from rollgym.cli.settings import takes_settings
from rollgym.cli.terminal import UpdateProgress, complain, print_summary, progress_bar, show_episodes
from rollgym.core.settings import Settings
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError, RollgymError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from rollgym.core.task import Task
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.ray.engine import RayEngine
    from rollgym.runs.summary import Summary
INTERRUPTED = "interrupted; the same command resumes"
_GRACE_SECONDS = 3.0
_REDRAW_SECONDS = 0.5


@takes_settings("run")
def run(
    context: typer.Context,
    spec: EnvSpec,
    settings: Settings,
    *,
    tasks: TaskPaths = None,
    policy: Annotated[
        str,
        Option(
            metavar="SPEC",
            help="The model that plays: SGLang URLs joined by commas, vllm:URL, openai:URL, hf:MODEL, "
            "script:FILE or file.py:Class.",
        ),
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The run folder. If it holds this run already, the run resumes.")
    ],
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The model to ask an openai: or vllm: server for, if it serves several."),
    ] = None,
    n: Annotated[int, count_option("Episodes for each task. A resume may ask for more.", "-n")] = 1,
    limit: Annotated[
        int | None, count_option("Play only the first N tasks. Without --tasks, generate N.")
    ] = None,
    subset: Annotated[int | None, count_option("Play N tasks, drawn at random by --seed.")] = None,
    code_changed: Annotated[
        bool,
        Option(
            "--code-changed",
            help="Resume although your code or an MCP server was edited. The stored episodes keep their "
            "rewards until you regrade them.",
        ),
    ] = False,
    patience: Annotated[
        float | None,
        Option(min=0, help="Seconds to keep retrying the server of the policy or the scorer. By default 60."),
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    scorer_format: flags.ScorerFormatName = None,
    scorer_tokenizer: flags.ScorerTokenizer = None,
    reduce: flags.Reduce = None,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Play on a Ray cluster: its address, auto for a running one, or local for a new one.",
        ),
    ] = None,
    workers: Annotated[
        int | None, count_option("With --ray, how many actors play. By default one a node, and at least 2.")
    ] = None,
    worker_gpus: Annotated[
        float,
        Option(min=0, help="With --ray, the GPUs of each actor, for an hf: model or a retriever's encoder."),
    ] = 0,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
) -> None:
    """Play episodes into a run folder. The same command again resumes."""
    from rollgym.policies.names import engines_policy, make_policy
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.ray.engine import RayEngine
    from rollgym.rollout.runner import is_never_scheduled, refuse_idle_schedule

    if (workers or worker_gpus) and not ray:
        raise InputError("--workers and --worker-gpus are for --ray")
    scorer = flags.scorer_arguments(settings.scorer, scorer_format, scorer_tokenizer, reduce)
    # slime's file may hold `patience`, whatever policy it is evaluated with.
    source = context.get_parameter_source("patience")
    if source and source.name == "DEFAULT_MAP" and not policy.startswith(flags.SERVED):
        complain("note: this policy has no use for the file's patience")
        patience = None
    for_policy = flags.share_out(
        flags.only_given(device=device, dtype=dtype, patience=patience), policy, scorer
    )
    sampler = engines_policy(make_policy(policy, model=model, **for_policy))
    # So may a trainer's file hold `schedule`.
    if settings.schedule == "none" and context.params["schedule"] is None and is_never_scheduled(sampler):
        complain("note: this policy has no use for the file's schedule")
        settings = replace(settings, schedule="cache")
    refuse_idle_schedule(sampler, settings)  # before a model is loaded
    engine = Engine.of(sampler, spec, replace(settings, scorer=scorer or None))
    player = RayEngine(engine, ray, workers=workers, gpus=worker_gpus) if ray else engine
    summary = play(
        player,
        spec.read_tasks(
            tasks,
            columns=column_names(context, columns),
            skip_blank_answers=skip_blank_answers,
            limit=limit,
            subset=subset,
            seed=settings.seed or 0,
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
    from rollgym.rollout.engine import Engine
    from rollgym.runs.folder import RunFolder
    from rollgym.runs.runner import run_on_fast_loop, run_to_folder

    async def until_stopped(update: UpdateProgress) -> "Summary":
        folder, paused = RunFolder(out), 0

        def show(summary: "Summary", total: int) -> None:
            show_episodes(update, summary, paused if summary.episodes < total else 0)

        async def redraw() -> None:
            """Episodes pause, and a log's next line falls due, even while none ends."""
            nonlocal paused
            while True:
                await asyncio.sleep(_REDRAW_SECONDS)
                paused = engine.runner.paused if isinstance(engine, Engine) and engine.is_open else 0
                if total := folder.summary.planned:
                    show(folder.summary, total)

        playing = asyncio.create_task(
            run_to_folder(engine, tasks, n, folder, show, code_changed=code_changed)
        )
        redrawing = asyncio.create_task(redraw())
        playing.add_done_callback(lambda _: redrawing.cancel())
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


@contextmanager
def stopped_by_signals(run: asyncio.Task[Any], save: Callable[[], None]) -> Iterator[None]:
    """End a run tidily on SIGTERM or Ctrl-C, even if user code is blocking the event loop.

    A signal cancels `run`. If the loop then does not answer, `save` is called and the process exits.

    Python runs a signal's handler only between two lines of the main thread, so a thread listens instead.
    """
    loop, over = run.get_loop(), threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        while (number := reader.recv(1)) and number[0] not in (signal.SIGTERM, signal.SIGINT):
            pass
        if not number:
            return
        if number[0] == signal.SIGTERM:  # on Ctrl-C, asyncio cancels the run itself
            loop.call_soon_threadsafe(run.cancel)
        while not over.wait(0.1):
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            if not (answered.wait(_GRACE_SECONDS) or over.is_set()):
                with suppress(Exception):
                    save()
                complain(f"the event loop is blocked, so running episodes were not torn down\n{INTERRUPTED}")
                os._exit(1)

    with ExitStack() as stack:
        stack.enter_context(reader)
        listener = threading.Thread(target=listen, name="rollgym-signals", daemon=True)
        listener.start()
        stack.callback(listener.join, 0.2)
        stack.callback(over.set)
        stack.enter_context(writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        # Only a signal that has a handler is written to the socket.
        former = signal.signal(signal.SIGTERM, lambda number, frame: None)
        stack.callback(signal.signal, signal.SIGTERM, former or signal.SIG_DFL)
        yield
