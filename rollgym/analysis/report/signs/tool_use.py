"""What an episode's tools answered, and which of its calls were never run."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rollgym.core.records import Action
from rollgym.rollout.segments import EnvSegment, PolicySegment
from rollgym.rollout.trajectory import Trajectory
from rollgym.tools.call_formats import NATIVE_CALL

STRAY_CALL = "stray call"
#: A longer result is output that mentions an error, unless it begins as one or is a traceback.
_LONGEST_ERROR = 400
_KEPT_CHARACTERS = 200
_FRAME = re.compile(r"\A\s*<(\w+)>|</\w+>\s*\Z")
_ERROR = re.compile(
    r"(?<!Assertion)(?:Error|Exception)\b|\b(?i:error\"?:|not found|no such file|denied|timed out|rate.?limit"
    r"|too many requests|unauthori[sz]ed|forbidden|unavailable|refused|unreachable|quota|invalid (?:api )?key"
    r"|fatal:|failed to|(?:could not|cannot|unable to) (?:connect|resolve|reach))"
)
_CALL_MARKER = re.compile(r"<[^<>\s/]{0,30}(?:tool|function).?call[^<>\s]{0,20}>|\[TOOL_CALLS\]|<function=")
_FENCES = {"shell": "bash|sh|shell", "bash": "bash|sh|shell"}


class ToolResult(NamedTuple):
    #: "" if the record does not say.
    tool: str
    #: Its line that names an error, if it is one.
    error: str | None


def tool_results(episode: Trajectory) -> tuple[ToolResult, ...]:
    results: list[ToolResult] = []
    names: list[str] = []
    for segment in episode.all_segments:
        if segment.origin == "policy":
            names = _tools_called(segment)
        elif segment.calls or names:
            texts = list(_texts(segment))
            named = names if len(names) == len(texts) else [""] * len(texts)
            results += (
                ToolResult(sys.intern(name), _error_in(text)) for name, text in zip(named, texts, strict=True)
            )
    return tuple(results)


def _tools_called(turn: PolicySegment) -> list[str]:
    if calls := turn.tool_calls:
        return [call.name for call in calls]
    if turn.message and (written := turn.message.extra.get("tool_calls")):
        return [str(call.get("function", call).get("name", "")) for call in written]
    tag = re.search(r"</([\w.-]+)>\W*\Z", turn.text[-80:])
    return [tag[1]] if tag and tag[1] not in ("think", "answer") else []


def _texts(observation: EnvSegment) -> Iterator[str]:
    results = [message for message in observation.messages if message.role == "tool"]
    for text in [message.content for message in results or observation.messages] or [observation.text]:
        yield _FRAME.sub("", text if len(text) < 2000 else f"{text[:500]}\n{text[-1000:]}").strip()


def _error_in(text: str) -> str | None:
    lines = text.splitlines()
    if len(text) > _LONGEST_ERROR and "Traceback" not in text:
        lines = lines[:1] if text[:5].lower() == "error" else []
    # A traceback ends in its cause.
    line = next((line for line in reversed(lines) if _ERROR.search(line)), None)
    return line and sys.intern(line.strip()[:_KEPT_CHARACTERS])


def stray_call(episode: Trajectory) -> str | None:
    """The first call that is written in another format than the run's, and so was not run."""
    declared = [tool.get("function", tool).get("name", "") for tool in episode.tools]
    stops = {stop for segment in episode.segments if segment.origin == "policy" for stop in segment.stop}
    tags = [stop[2:-1] for stop in stops - {"</answer>", "</think>"} if stop.startswith("</")]
    closings = tuple(f"</{tag}>" for tag in tags)
    idle = [one for one in episode.actions if not (one.text.endswith(closings) or (declared and one.calls))]
    # A program in a fence may be the answer, and a command in one may explain work that is done.
    fences_count = (
        len(idle) == len(episode.actions) and not episode.reward and "accepted" not in episode.metrics
    )
    for action in idle:
        if found := _call_in(action, declared or tags, episode, fences_count=fences_count):
            return action.reply[found.start() :][:_KEPT_CHARACTERS]
    return None


def _call_in(
    action: Action, names: list[str], episode: Trajectory, *, fences_count: bool
) -> re.Match[str] | None:
    reply, is_native = action.reply, bool(episode.tools)
    if not names:
        found = _CALL_MARKER.search(reply)
        # A task may ask for a call as its answer, and an agent may read its own format.
        is_asked_for = found and any(found[0] in message.content for message in episode.messages)
        return None if is_asked_for or action.calls else found
    if found := _CALL_MARKER.search(reply) or NATIVE_CALL.search(reply):
        return found
    name = "|".join(map(re.escape, names))
    forms = [rf"^\W{{0,3}}Action(?: \d+)?\W{{1,4}}(?i:{name})\b"]
    if "```" not in reply:  # where a program may have a function of that name
        forms.append(rf"^(?:{name})[(\[]")
    if is_native:
        forms.append(rf"<(?:{name})>")
    if fences_count:
        forms.append(rf"^```(?:{'|'.join(_FENCES.get(one, re.escape(one)) for one in names)})$")
    return re.search("|".join(forms), reply, re.M)
