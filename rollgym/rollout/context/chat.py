"""The conversation as chat messages, for a model behind an API. It yields text and no token ids."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from msgspec.structs import replace

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core import thoughts
from rollgym.core.choices import Trie
from rollgym.core.records import Action, Call, ContextUse, Observation
from rollgym.core.seeds import derive_seed
from rollgym.core.settings import NEUTRAL_SAMPLING, Limits, Sampling, Settings
from rollgym.core.task import Message, Rendered, valid_text
from rollgym.envs.env import Env
from rollgym.envs.episode.loop import Ending, Interruption
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import NextTurn
from rollgym.envs.episode.written import written_action
from rollgym.envs.spec import Route
from rollgym.errors import InputError
from rollgym.formats.calls import limit_calls
from rollgym.formats.template import declare_tool
from rollgym.policies.chat.client import ChatClient, ChatRequest
from rollgym.policies.chat.wire import Completion
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context.framing import TokenisedPrompt
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import EnvSegment, PolicySegment
from rollgym.tools.tool import Tool

_USE_TOKENS = "use a policy that works on tokens, such as an SGLang URL, vllm:URL or hf:MODEL"
#: The limits that need a tokenizer, with their flags.
_COUNTED_LIMITS = {
    "tokens": "--max-tokens",
    "observation_tokens": "--max-observation-tokens",
    "context": "--max-context",
    "prompt_tokens": "--max-prompt-tokens",
}
#: Sent back for a call that the API kept to itself, since some refuse an empty message.
_LOST_CALL = "(a tool call that could not be read)"
_USE_TAGS = "that call was not run. Write it between the tool's tags, as the instructions show."


@dataclass(frozen=True)
class ChatApi:
    """A started chat API: what `Model` is to a policy that works on tokens."""

    client: ChatClient
    #: The fields that every request has: the template's arguments.
    fields: dict[str, Any]
    native_calls: bool
    #: Each running request, by its episode's key.
    requests: dict[str, asyncio.Task[Completion | None]] = field(default_factory=dict)
    #: Stands in a checkpoint where a tokenizer's would.
    fingerprint: ClassVar[str] = "chat"
    tries: ClassVar[Mapping[str, Trie]] = {}

    @staticmethod
    def check(route: Route, pool: Pool[Env], settings: Settings) -> None:
        """Refuse what no chat API could play."""
        if route.has_agent:
            raise InputError(
                f"{route.spec.name} is an AgentEnv, which records token ids, and a chat API gives none; "
                "use an SGLang URL, vllm:URL or hf:MODEL"
            )
        if settings.tokenizer is not None:
            raise InputError("a chat API takes text, so it has no use for a tokenizer")
        if route.calls not in ("tags", "auto"):
            raise InputError(
                f"a chat API reads tool calls itself, so calls is tags or auto, not {route.calls!r}"
            )
        _check_limits(pool.limits)
        with pool.borrow() as env:
            if env.choices() or env.markers(None):
                raise InputError(f"a chat API cannot constrain a turn or read marker tokens; {_USE_TOKENS}")

    @classmethod
    def of(cls, client: ChatClient, settings: Settings, route: Route, pool: Pool[Env]) -> "ChatApi":
        """Refuses whatever the started client's API cannot honour."""
        fields: dict[str, Any] = {}
        if pool.native_calls and not client.server.parses_calls:
            raise InputError(
                "the server would leave tool calls in the text; start it with --tool-call-parser, "
                "or use --calls tags"
            )
        if settings.template_args:
            if not client.server.is_extended:
                raise InputError("this chat API takes no template arguments; SGLang's and vLLM's do")
            fields["chat_template_kwargs"] = settings.template_args
        api = cls(client, fields, pool.native_calls)
        api.sampling_fields(settings.sampling)
        return api.adapted(pool.limits, settings.step_separator if settings.step_beam else None)

    @property
    def tokenizer(self) -> Tokenizer:
        raise InputError(
            f"a chat API gives text, so there is no tokenizer and no ids to train on; {_USE_TOKENS}"
        )

    def adapted(self, limits: Limits, separator: str | None) -> "ChatApi":
        _check_limits(limits)
        if separator is not None:
            raise InputError(f"a chat API cannot go on from a step, so it cannot search steps; {_USE_TOKENS}")
        return self

    def new_context(
        self,
        plan: EpisodePlan,
        markers: Callable[[], Sequence[str]],
        tools: Callable[[], Sequence[Tool]],
        saved: TokenSequence | None,
    ) -> "ChatContext":
        return ChatContext(self, plan, markers, tools, saved)

    def abort(self, key: str) -> None:
        if request := self.requests.get(key):
            request.cancel()

    def release(self, key: str) -> None:
        """Nothing is kept between an episode's requests."""

    def sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        if sampling.extra:
            raise InputError("Sampling(extra=...) is for a server of tokens; use ChatModel(extra=...)")
        fields: dict[str, Any] = {"temperature": sampling.effective_temperature}
        if self.client.server.is_extended:
            return NEUTRAL_SAMPLING | fields | {"top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        if sampling.top_k is not None:
            raise InputError("this chat API takes no top_k; SGLang's and vLLM's do")
        # Some models refuse a request that has both a temperature and top_p.
        return fields if sampling.top_p == 1 else fields | {"top_p": sampling.top_p}


def _check_limits(limits: Limits) -> None:
    if limits.compacts:
        raise InputError(f"a chat API cannot measure its context, which `when_full` needs; {_USE_TOKENS}")
    for name, flag in _COUNTED_LIMITS.items():
        if (value := getattr(limits, name)) is not None:
            raise InputError(
                f"a chat API cannot keep to the limit {name}={value} ({flag}, or the environment's default), "
                f"which needs a tokenizer. Limit each turn with --max-turn-tokens, or {_USE_TOKENS}."
            )


class ChatContext:
    """Keeps the episode in segments without ids. Each request is made from them, so a saved one can go on."""

    #: Only a chat template opens a thought for the model, and that is the server's.
    opens_thought = False

    def __init__(
        self,
        api: ChatApi,
        plan: EpisodePlan,
        markers: Callable[[], Sequence[str]],
        tools: Callable[[], Sequence[Tool]],
        saved: TokenSequence | None,
    ) -> None:
        self._api, self._plan, self._markers, self._tools = api, plan, markers, tools
        self._fields = api.fields | api.sampling_fields(plan.sampling)
        self._prompted = saved is not None
        self.sequence = TokenSequence(TokenisedPrompt()) if saved is None else saved
        self._turn_ended = time.perf_counter()

    def append(self, observation: Observation, calls: int = 0) -> None:
        """Add the prompt or an observation.

        An API cannot add to the assistant's turn, so an inline observation becomes a user's message.
        """
        if observation.prefill:
            raise InputError(f"a chat API cannot start a turn with a prefill; {_USE_TOKENS}")
        given = observation.messages or (Message("user", observation.text),)
        messages = tuple(replace(message, content=valid_text(str(message.content))) for message in given)
        seconds = time.perf_counter() - self._turn_ended
        if self._prompted and not observation.restart:
            text = valid_text(observation.text)
            self.sequence.pending = EnvSegment(text=text, seconds=seconds, messages=messages, calls=calls)
            return
        if isinstance(observation.content, Rendered) or self._markers():
            raise InputError(f"a chat API cannot read a rendered prompt or marker tokens; {_USE_TOKENS}")
        declared = tuple(map(declare_tool, self._tools())) if self._api.native_calls else ()
        prompt = TokenisedPrompt(messages=messages, tools=declared)
        if self._prompted:
            self.sequence = self.sequence.restarted(prompt, seconds, calls)
        else:
            self.sequence, self._prompted = TokenSequence(prompt), True

    def use(self) -> ContextUse:
        """What the API counted for the last turn. It does not tell its limit."""
        turn = self.sequence.segments[-1]
        usage = turn.usage if turn.origin == "policy" else None
        return ContextUse(usage.prompt_tokens + usage.completion_tokens if usage else 0)

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if wanted.turn.choices is not None:
            raise InputError(f"a chat API cannot constrain a turn; {_USE_TOKENS}")
        if self._plan.aborting():
            return Interruption.ABORT
        own_cap = wanted.turn.max_tokens
        cap = min(filter(None, (own_cap, self._plan.limits.turn_tokens)), default=None)

        started = time.perf_counter()
        with self._plan.progress.stopwatch.during("model"):
            completion = await self._complete(self._request(wanted, cap))
        self._turn_ended = time.perf_counter()
        if isinstance(completion, Interruption):
            return completion
        if completion is None:
            return Ending("truncated", "context")
        # Each reply is a new message, so no thought is open when it begins.
        action = self._keep(completion, wanted._replace(thinking=False), self._turn_ended - started)

        if action.finish != "length":
            return action
        if completion.finish == "context":
            return Ending("truncated", "context", action)
        # The environment reads a turn that its own limit cut. A lower limit, the API's too, ends the episode.
        reached = cap and (completion.usage is None or completion.usage.completion_tokens >= cap)
        return action if reached and cap == own_cap else Ending("truncated", "tokens", action)

    def _request(self, wanted: NextTurn, cap: int | None) -> ChatRequest:
        sequence, fields = self.sequence, self._fields
        messages, earlier_thoughts = list(sequence.prompt.messages), {}
        for segment in [*sequence.segments, *filter(None, [sequence.pending])]:
            if segment.origin == "env":
                messages += segment.messages
            else:
                message, earlier_thoughts[len(messages)] = _sent_back(segment)
                messages.append(message)
        # An API reads only the calls to tools that it is sent, so those gained since the prompt go too.
        offered = map(declare_tool, self._tools() if self._api.native_calls else ())
        if tools := {tool["function"]["name"]: tool for tool in (*sequence.prompt.tools, *offered)}:
            fields = fields | {"tools": list(tools.values())}
        if self._plan.seed_was_given:
            fields = fields | {"seed": derive_seed(self._plan.sampling_seed, wanted.number)}
        return ChatRequest(messages, fields, cap, wanted.turn.stop, earlier_thoughts)

    async def _complete(self, request: ChatRequest) -> Completion | Interruption | None:
        """An abort drops the request, since an API returns no part of a reply."""
        running = self._api.requests[self._plan.key] = asyncio.create_task(self._api.client.complete(request))
        try:
            await asyncio.wait([running])
            return Interruption.ABORT if running.cancelled() else running.result()
        finally:
            self._api.requests.pop(self._plan.key, None)
            await cancel_all([running])

    def _keep(self, completion: Completion, wanted: NextTurn, seconds: float) -> Action:
        """Record the reply as a turn."""
        action = _action_in(completion, wanted)
        message: dict[str, Any] = {"content": action.text}
        # Calls follow the text, so a stop tag has cut them off.
        if action.finish != "tag" and completion.calls:
            calls = limit_calls(completion.calls)
            if self._api.native_calls:
                message["extra"] = dict(completion.extra)
            else:
                calls = (Call(calls[0].name, error=_USE_TAGS),)
            action = replace(action, calls=calls)
        action = replace(action, text=_marked(completion.thought) + action.text)
        segment = PolicySegment(
            text=action.text,
            finish=action.finish,
            stop=wanted.turn.stop,
            temperature=self._plan.sampling.effective_temperature,
            logprob_kind="none",
            crc=0,
            seconds=seconds,
            meta={"message": message},
            tool_calls=action.calls,
            usage=completion.usage,
            model=completion.model,
        )
        self.sequence.add(segment)
        return action


def _action_in(completion: Completion, wanted: NextTurn) -> Action:
    """The reply up to its first stop tag. A tag in its thought, or in a rejected call, ends no turn."""
    if completion.rejected:
        return wanted.action(completion.text, "eos")
    start, is_cut = completion.thought_end, completion.finish != "stop"
    if wanted.answers_in_thought or thoughts.CLOSE in wanted.turn.stop:
        start = 0
    elif is_cut and completion.ends_in_thought:
        # A tool's tag still counts, since a model that is only asked to think often leaves the thought open.
        stop = tuple(tag for tag in wanted.turn.stop if tag != thoughts.ANSWER_END)
        wanted = wanted._replace(turn=replace(wanted.turn, stop=stop))
    action = written_action(completion.text[start:], wanted, None)
    finish = "length" if is_cut and action.finish != "tag" else action.finish
    return replace(action, text=completion.text[:start] + action.text, finish=finish)


def _marked(thought: str) -> str:
    """The thought as environments expect it. It is closed, so that nothing in it ends the turn's text."""
    thought = thought.replace(thoughts.OPEN, " ").replace(thoughts.CLOSE, " ")
    return f"{thoughts.OPEN}{thought}{thoughts.CLOSE}" if thought.strip() else ""


def _sent_back(turn: PolicySegment) -> tuple[Message, str]:
    """The turn's message, and the thought that came apart from it.

    A turn with calls goes back with all its fields, as reasoning models need. Any other is its text.
    """
    if "message" not in turn.meta:
        raise InputError(
            "a chat episode goes on only from `Trajectory.to_json`, not from a run folder's line"
        )
    content, extra = turn.meta["message"]["content"], turn.meta["message"].get("extra", {})
    thought = turn.text.removesuffix(content).removeprefix(thoughts.OPEN).removesuffix(thoughts.CLOSE)
    if turn.tool_calls and not (content or extra.get("tool_calls")):
        content = _LOST_CALL
    return Message("assistant", content, extra), thought
