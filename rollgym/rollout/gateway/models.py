"""The model, set up for each list of tools that agents send."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import msgspec
from cachetools import LRUCache

from rollgym.core.settings import Limits
from rollgym.errors import InputError
from rollgym.formats.agent_format import AgentFormat
from rollgym.formats.calls import ParseCalls
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.gateway.neutral import AgentTool

_TOOL_LISTS = 256


class ToolModels:
    """An agent's calls are always native, so "tags", which is the setting's default, stands for "auto"."""

    def __init__(self, model: Model, calls: str | ParseCalls) -> None:
        if not model.chat.template.exists:
            raise InputError(f"an agent sends messages, but {model.tokenizer.name} has no chat template")
        self._model, self._calls = model, calls
        self._plain = AgentFormat(model.tokenizer, "tags", model.chat.template.arguments)
        self._plain.check("user")
        self._formats: LRUCache[bytes, AgentFormat] = LRUCache(_TOOL_LISTS)
        if calls != "tags":
            self._native  # noqa: B018  (a format that was asked for is checked at start-up)

    def offering(self, tools: Sequence[AgentTool], limits: Limits) -> Model:
        chat = self._plain
        if tools:
            key = msgspec.json.encode(tools)
            if key not in self._formats:
                self._formats[key] = self._native.offering(tools)
            chat = self._formats[key]
        return dataclasses.replace(
            self._model, chat=chat, framing=self._model.framing.under(limits).using(chat)
        )

    @cached_property
    def _native(self) -> AgentFormat:
        """Learned when it is first needed, since an agent without tools can use any template."""
        calls = "auto" if self._calls == "tags" else self._calls
        try:
            chat = AgentFormat(self._model.tokenizer, calls, self._plain.template.arguments)
        except InputError as error:
            # The advice that follows the cause is about tags, which an agent cannot use.
            cause = str(error).partition("; use calls=tags")[0].replace(", calls=tags", "")
            raise InputError(f"the agent's tools cannot be offered: {cause}") from None
        chat.check("tool")
        return chat
