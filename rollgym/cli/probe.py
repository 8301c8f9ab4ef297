"""rollgym probe"""

import asyncio
import json
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from rollgym.cli.arguments import (
    ColumnNames,
    SkipBlankAnswers,
    TaskPaths,
    assignments,
    column_names,
    count_option,
)
from rollgym.cli.settings import takes_settings
from rollgym.cli.terminal import complain, print_counts, progress_bar, say
from rollgym.core.settings import Settings
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError, RollgymError

if TYPE_CHECKING:
    from rollgym.analysis.probe.cleaning import CleanCopy
    from rollgym.analysis.probe.findings import ProbeReport
    from rollgym.analysis.probe.sampling import Sample

_PER_SOURCE = 20


@takes_settings("grading")
def probe(
    context: typer.Context,
    spec: EnvSpec,
    settings: Settings,
    tasks: TaskPaths = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="K", help=f"Tasks from each source: {_PER_SOURCE}, or all with --clean."),
    ] = None,
    seed: Annotated[int, Option(help="Chooses the sample, by source and id.")] = 0,
    allow: Annotated[float, Option(metavar="R", help="What junk may earn, for a shaped reward.")] = 0.0,
    concurrency: Annotated[int, count_option("Tasks in memory and being graded at once.")] = 8,
    clean: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the tasks here, less the flagged: .jsonl, .jsonl.gz or .parquet."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    columns: ColumnNames = None,
    skip_blank_answers: SkipBlankAnswers = False,
) -> None:
    """Check that junk and near misses earn no reward, and that right answers earn it all.

    It counts each source's tasks: those in the files (tasks), in the sample (probed), with a response that
    is known to be right (with_reference), on which junk earned reward (gamed), on which no reference earned
    1 or a respelling earned less (reference_failing), and that got no verdict (outages). It lists the tasks
    of the last three kinds, and exits with status 1 if there is any.

    With --json, the object has the counts, the same by `sources`, and `findings`, `advice`, `notes` and
    `clean`. A finding's `responses` holds the end of each response that was graded wrongly. For terminal,
    it also has `faults`, their `cures`, and the `cause` of a solution's failure.
    """
    from rollgym.analysis.probe.cleaning import CleanCopy
    from rollgym.analysis.probe.probing import probe_tasks
    from rollgym.analysis.probe.sampling import Sample
    from rollgym.envs.agent.env import refuse_agent

    if not (math.isfinite(allow) and allow < 1):
        raise InputError(f"--allow must be a number below the full reward of 1, not {allow}")
    routes = spec.routes
    generated = None if tasks else (limit or _PER_SOURCE) * len(routes.patterns)
    files = spec.read_tasks(
        tasks, limit=generated, columns=column_names(context, columns), skip_blank_answers=skip_blank_answers
    )
    if clean and not tasks:
        raise InputError('--clean copies task files; give --tasks one with rows such as {"seed": 0}')
    others = [
        assignments(context, "--set", context.params["options"], typed=False),
        [(route.spec.name, route.spec.given, route.calls) for route in routes.values],
        (settings.calls, context.params["config"]),
    ]
    copy = CleanCopy(files, clean, others) if clean else None
    # An agent takes no written turns. That is an error, unless a mix has other routes to probe.
    agents = [route for route in routes.values if route.has_agent]
    skipped = agents if len(agents) < len(routes.values) else []
    if not skipped and agents:
        refuse_agent(agents[0].spec.env_class)
    for route in skipped:
        complain(f"warning: route {route.name!r} is not probed, since its agent takes no written turns")
    per_source = limit or (None if clean else _PER_SOURCE)
    sample = Sample(files, per_source, seed, lambda source: routes.pick(source) not in skipped)
    with progress_bar("probed") as update:
        report = asyncio.run(
            probe_tasks(
                spec,
                settings,
                sample,
                allowed=allow,
                concurrency=concurrency,
                progress=update,
            )
        )
    result = report.to_dict()
    if not as_json:
        _print_report(report, result)
    try:
        if copy:
            result["clean"] = cleaned = {"file": str(clean)} | _write(copy, sample, report)
            if not as_json:
                say(
                    "wrote {file}: {removed} rows removed, {kept} kept, {unprobed} of them unprobed".format(
                        **cleaned
                    )
                )
    finally:  # a failed write must not cost the findings
        if as_json:
            print(json.dumps(result))
    if report.findings:
        raise typer.Exit(1)


def _write(copy: "CleanCopy", sample: "Sample", report: "ProbeReport") -> dict[str, Any]:
    flagged = report.flagged
    if len(flagged) == len(sample.keys):
        cure = "Look at the reward, not the data; if it is shaped, say what junk may earn with --allow."
        if report.advice:
            cure = (
                "These tasks need tests that their prompts do not show."
                if report.has_lookups
                else "Mend them as the advice says."
            )
        raise RollgymError(f"every task is flagged, so no clean copy was written. {cure}")
    copy.write(sample.keys, flagged)
    return {"removed": len(flagged), "kept": len(sample.keys) - len(flagged), "unprobed": report.unprobed}


def _print_report(report: "ProbeReport", result: dict[str, Any]) -> None:
    sources = result["sources"]
    print_counts("source", [*sources.items(), *([("all", result)] if len(sources) > 1 else ())])
    sections: dict[str, list[str]] = {
        "junk earns reward": [],
        "no reference earns full reward": [],
        "a respelling earns less than full reward": [],
        "the task has a fault": [],
        "could not be graded, so not fully probed": [],
    }
    gamed, failing, strict, faulty, outages = sections.values()
    for found in report.findings:
        label = f"{found.source}/{found.task_id}"
        if found.junk:
            gamed.append(f"{label}: {_listing(found.junk)}")
        if found.reference:
            cause = found.cause or _listing(found.reference.metrics)
            failing.append(f"{label}: reward {found.reference.value:g}{cause and f' ({cause})'}")
        if found.respellings:
            rewards = ", ".join(f"{name} = {value:g}" for name, value in found.respellings.items())
            strict.append(f"{label}: {rewards}")
        faulty += [f"{label}: {fault}" for fault in found.faults]
        if found.outage is not None:
            outages.append(f"{label}: {found.outage}")
    for heading, lines in sections.items():
        _print_section(heading, lines, "bold red")
    _print_section("what to do", report.advice, "bold")
    _print_notes(report)
    probed = f"{result['probed']} tasks probed"
    if report.findings:
        cut = f", {len(outages)} could not be graded" if outages else ""
        say(f"probe failed: {probed}, {len(report.flagged)} flagged{cut}", "bold red")
    else:
        say(f"probe passed: {probed}, {result['with_reference']} with a reference", "bold green")


def _print_notes(report: "ProbeReport") -> None:
    refused = Counter(name for note in report.notes for name in note.strict_about)
    _print_section(
        "note: the reward refuses these spellings of the right answer, which may be meant",
        [f"{name}: {count} of {report.total['probed']} tasks" for name, count in refused.most_common()],
        "bold",
    )
    _print_section(
        "note: the tests do not notice these changes to a reference, which may be harmless",
        [f"{note.source}/{note.task_id}: {change}" for note in report.notes for change in note.unnoticed],
        "bold",
    )


def _print_section(heading: str, lines: list[str], style: str) -> None:
    if lines:
        say(f"{heading}:", style)
        say("".join(f"  {' '.join(line.splitlines())}\n" for line in lines))


def _listing(numbers: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:g}" for name, value in numbers.items() if value)
