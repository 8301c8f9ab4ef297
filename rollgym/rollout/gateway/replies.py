"""Makes the reply that an agent gets of the turn that the model wrote."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.data.bounds import is_too_deep
from rollgym.formats.chat_format import ChatFormat
from rollgym.rollout.gateway.apis.fields import MOST_LEVELS, arguments_text, is_tool_name
from rollgym.rollout.gateway.context import WrittenTurn
from rollgym.rollout.gateway.history import StoredTurn
from rollgym.rollout.gateway.neutral import TEXT_ARGUMENT, AgentMessage, AgentRequest, ReplyEnd


class Replied(NamedTuple):
    end: ReplyEnd
    #: Every call of the turn. One that the agent did not get has an `error`.
    calls: tuple[Call, ...]


def store_reply(turn: StoredTurn, written: WrittenTurn, request: AgentRequest, chat: ChatFormat) -> Replied:
    """No API has a form for a call that cannot be read, so a turn with only such calls is text."""
    stop = ""
    if written.finish == "tag":
        stop = max(filter(written.text.endswith, request.stop), key=len, default="")
    thought, text, parsed = chat.parse(written.text, written.thinking)
    made = [] if request.tool_choice == "none" else list(map(_checked, parsed))
    if not request.parallel_calls:
        for at in [at for at, call in enumerate(made) if call.error is None][1:]:
            made[at] = replace(made[at], error="the agent takes one call at a time")
    if calls := [call for call in made if call.error is None]:
        text, stop = text.removesuffix(stop.strip()).rstrip(), ""
    else:
        text = chat.markers.reply(written.text.removesuffix(stop), written.thinking).strip()
    sent = tuple(replace(_as_sent(call, request), id=f"call_{turn.id}{n:02}") for n, call in enumerate(calls))
    turn.reply = AgentMessage("assistant", text, thought, sent, stop=stop)
    turn.written_calls = tuple(calls)
    turn.end, turn.ended_at = len(turn.sequence.segments), time.perf_counter()
    if written.finish == "length":
        return Replied("length", tuple(made))
    if calls:
        return Replied("calls", tuple(made))
    return Replied("stop" if stop else "end", tuple(made))


def _checked(call: Call) -> Call:
    """The call, with an error if an agent that sent it back would be refused for what the model wrote."""
    if is_too_deep(call.arguments, MOST_LEVELS):
        return replace(call, arguments={}, error=f"its arguments are nested over {MOST_LEVELS} levels deep")
    if call.error is None and not is_tool_name(call.name):
        return replace(call, error="no tool can have this name")
    return call


def _as_sent(call: Call, request: AgentRequest) -> Call:
    """A tool that takes free text gets one text, whatever arguments the model gave it."""
    tool = request.tool(call.name)
    if tool is None or tool.kind != "text":
        return call
    text = call.arguments.get(TEXT_ARGUMENT)
    return replace(call, arguments={TEXT_ARGUMENT: text if isinstance(text, str) else arguments_text(call)})
