"""What one episode spent in time and in prompt tokens. Summaries, reports and trainers all read it here."""

from typing import NamedTuple

from rollgym.concurrency.stopwatch import TOOL_PREFIX
from rollgym.rollout.trajectory import Trajectory

TOTAL = "total"
#: The phases in which an episode waits on the model server.
_GENERATING = ("model", "paused", "group")
_GRADING = ("grade", "scorer")
# Anything longer is no measurement, and could overflow a sum.
_MOST_SECONDS = 1e9
# Each phase is rounded on its own, so they may miss the total by a little.
_ROUNDING = 1e-4


class Spending(NamedTuple):
    """Tokens are counted over those requests for which the server said what it had cached."""

    #: The total, the phases that add up to it, and the tools.
    seconds: dict[str, float]
    #: False for an older record, of which only the model's and the tools' time is known.
    is_timed: bool
    prompt_tokens: int = 0
    cached_tokens: int = 0
    #: The prompt tokens that an earlier turn had already sent, and how many of those were not in the cache.
    resent_tokens: int = 0
    refilled_tokens: int = 0

    @property
    def largest_phase(self) -> str:
        """The largest but for `paused`."""
        phases = phases_in(self.seconds)
        phases.pop("paused", None)
        return max(phases, key=phases.__getitem__)

    @property
    def unpaused_seconds(self) -> float:
        """How slow the episode itself was. A pause is the scheduler's choice."""
        return max(0.0, self.seconds[TOTAL] - self.seconds.get("paused", 0.0))

    @property
    def generating_seconds(self) -> float:
        return sum(self.seconds.get(phase, 0.0) for phase in _GENERATING)

    @property
    def grading_seconds(self) -> float:
        return sum(self.seconds.get(phase, 0.0) for phase in _GRADING)

    @property
    def environment_seconds(self) -> float:
        """The rest: tools, the reset, containers and the teardown."""
        return max(0.0, self.seconds[TOTAL] - self.generating_seconds - self.grading_seconds)


def spending_of(episode: Trajectory) -> Spending:
    recorded = {name: value for name, value in episode.seconds.items() if 0 <= value < _MOST_SECONDS}
    seconds = _adding_up({"model": 0.0, "tools": 0.0} | (recorded or _seconds_of_segments(episode)))
    return Spending(seconds, bool(recorded), *_prompt_counts(episode))


def phases_in(seconds: dict[str, float]) -> dict[str, float]:
    """Without the total and the tools."""
    return {
        name: value for name, value in seconds.items() if name != TOTAL and not name.startswith(TOOL_PREFIX)
    }


def _seconds_of_segments(episode: Trajectory) -> dict[str, float]:
    seconds = {"model": 0.0, "tools": 0.0}
    for segment in episode.all_segments:
        if 0 <= segment.seconds < _MOST_SECONDS:
            seconds["model" if segment.origin == "policy" else "tools"] += segment.seconds
    return seconds


def _adding_up(seconds: dict[str, float]) -> dict[str, float]:
    """With a total that is the sum of the phases, as a record that was written by hand may not have."""
    in_phases = sum(phases_in(seconds).values())
    rest = seconds.get(TOTAL, 0.0) - in_phases
    if rest > _ROUNDING:
        return seconds | {"other": seconds.get("other", 0.0) + rest}
    if rest < -_ROUNDING or TOTAL not in seconds:
        return seconds | {TOTAL: in_phases}
    return seconds


def _prompt_counts(episode: Trajectory) -> tuple[int, int, int, int]:
    """The token counts of a `Spending`, in its order."""
    prompt = cached = resent = refilled = 0
    for sequence in (episode, *episode.later_sequences):
        length, sent_before = len(sequence.prompt), 0
        for segment in sequence.segments:
            if segment.origin == "policy":
                sent = segment.usage.prompt_tokens if segment.usage else length
                if segment.cached_tokens is not None and segment.cached_tokens >= 0 and sent > 0:
                    repeated = min(max(sent_before, 0), sent)
                    prompt += sent
                    cached += min(segment.cached_tokens, sent)
                    resent += repeated
                    refilled += max(0, repeated - segment.cached_tokens)
                sent_before = sent
            length += len(segment.ids)
    return prompt, cached, resent, refilled
