"""Findings about tools that do not work, and calls that do not reach them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rollgym.analysis.report.diagnosis.finding import Finding, examples_of, quoted
from rollgym.analysis.report.signs.hacks import as_evidence
from rollgym.analysis.report.signs.tool_use import STRAY_CALL
from rollgym.analysis.report.statistics import grouped
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.secrets.hiding import hide

_FEWEST_ERRORS, _FEWEST_STRAYS = 5, 2
_DOMINANT_SHARE, _NEARLY_ALL, _STRAY_SHARE = 1 / 3, 0.9, 0.02
_DETAIL = re.compile(r"""\w*\d\w*|'[^']*'|"[^"]*"(?!:|}|$)|\S*/\S*""")


@lru_cache(4096)
def cause_of(error: str) -> str:
    """Errors that differ only in a number, a path or a quoted value have one cause."""
    return _DETAIL.sub("", error)


def dominant_errors(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    for source, some in grouped(episodes, lambda episode: episode.source).items():
        results = ((result, episode) for episode in some for result in episode.tool_results)
        for tool, own in grouped(results, lambda pair: pair[0].tool).items():
            errors = [(result.error, episode) for result, episode in own if result.error]
            alike = max(grouped(errors, lambda pair: cause_of(pair[0])).values(), key=len, default=[])
            if len(errors) >= _NEARLY_ALL * len(own):  # whatever their words, which may repeat the arguments
                alike = errors
            if len(alike) >= max(_FEWEST_ERRORS, _DOMINANT_SHARE * len(own)):
                [(error, _)] = Counter(error for error, _ in alike).most_common(1)
                example = quoted(as_evidence(hide(error)))
                whose = f"the tool {tool}" if tool else "the tools"
                yield Finding(
                    "tool-error",
                    f"One error dominates the results of {whose} in {source}",
                    f"{len(alike):,} of {len(own):,} results are errors like {example}. "
                    "If that is not the model's own mistake, it is learning to do without the tool.",
                    examples_of([episode for _, episode in alike]),
                )


def stray_calls(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    for source, some in grouped(episodes, lambda episode: episode.source).items():
        astray = [episode for episode in some if STRAY_CALL in episode.signs]
        if len(astray) >= max(_FEWEST_STRAYS, _STRAY_SHARE * len(some)):
            yield Finding(
                "stray-calls",
                f"The model calls tools in a format that the run did not ask for, in {source}",
                f"{len(astray):,} of {len(some):,} episodes hold a call that was not run, such as "
                f"{quoted(astray[0].signs[STRAY_CALL] or '')}. `--calls auto` takes the model's own "
                "format, and `--calls tags` asks for tags. Check also that no prompt asks for another.",
                examples_of(astray),
            )
