"""An agent's request and its reply, in a form that belongs to no API."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, Literal

from msgspec import Struct

from rollgym.core.records import Call

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]
#: The model ended its turn, ended it with calls, wrote a stop text, or used up the request's tokens.
ReplyEnd = Literal["end", "calls", "stop", "length"]


#: The one argument of a tool that takes free text.
TEXT_ARGUMENT = "input"


class AgentMessage(Struct, frozen=True, gc=False):
    """A message, in any of the APIs.

    Only the assistant's has a `thought` and `calls`. A tool's names the call that it answers.
    """

    role: Role
    text: str
    thought: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    #: The stop text at which the model's turn ended. `text` leaves it out.
    stop: str = ""


class AgentTool(Struct, frozen=True):
    name: str
    description: str
    schema: dict[str, Any]
    #: How the agent gets a call: as arguments, as the text of the one argument `input`, or as a tool search.
    kind: Literal["function", "text", "search"] = "function"
    #: The agent's namespace for it. `name` starts with that and a dot if another tool has the same name.
    namespace: str = ""


class AgentRequest(Struct, frozen=True, kw_only=True):
    messages: Sequence[AgentMessage]
    #: A system prompt that came apart from the messages.
    instructions: str = ""
    #: The id of a reply, whose conversation comes before `messages`.
    previous: str | None = None
    #: Words that the reply must begin with.
    prefill: str = ""
    tools: tuple[AgentTool, ...] = ()
    #: Tools that the model learns of from a tool's result, and not from its prompt.
    deferred: tuple[AgentTool, ...] = ()
    tool_choice: ToolChoice = "auto"
    #: The tool that a required call must name.
    tool_name: str | None = None
    parallel_calls: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    #: The JSON schema that a reply in words must fit.
    schema: dict[str, Any] | None = None
    #: The names of the fields and hosted tools that have no effect.
    ignored: tuple[str, ...] = ()
    #: The agent's sampling settings, by the API's names. The run's win.
    sampling: dict[str, Any] = {}
    model: str = ""
    stream: bool = False
    stream_usage: bool = False
    #: After how many seconds its client gives up, if it said so.
    timeout: float | None = None

    def tool(self, name: str) -> AgentTool | None:
        return next((tool for tool in (*self.tools, *self.deferred) if tool.name == name), None)


class AgentReply(Struct, frozen=True, kw_only=True):
    id: str
    created: int
    message: AgentMessage
    end: ReplyEnd
    prompt_tokens: int
    sampled_tokens: int


class RequestProblem(Enum):
    """Why a request gets no reply: its HTTP status, and OpenAI's code for it."""

    INVALID = 400, None
    LIMIT = 400, "context_length_exceeded"
    HOSTED = 400, "unsupported_tool"
    KEY = 401, "invalid_api_key"
    ROUTE = 404, "unknown_url"
    SIZE = 413, "request_too_large"
    STOPPED = 503, None

    def __init__(self, status: int, code: str | None) -> None:
        self.status, self.code = status, code


class RequestRefused(Exception):
    """The agent gets this as its API's own error."""

    def __init__(
        self, message: str, problem: RequestProblem = RequestProblem.INVALID, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.problem, self.field = message, problem, field
