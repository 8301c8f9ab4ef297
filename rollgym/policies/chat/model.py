"""A model behind a chat API: a policy to evaluate, or one for an environment to call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from rollgym.concurrency.holding import SharedResource
from rollgym.core.task import Message, to_messages
from rollgym.errors import Refused, TooLong, Unavailable
from rollgym.net import parse_url
from rollgym.policies.chat.client import ChatClient, ChatRequest, ChatSettings

_SETUP_ROLES = ("system", "developer")
#: The lowest limit on new tokens that every API takes.
_FEWEST_TOKENS = 16


class CutOff(Unavailable):
    """A reply ran into a limit on its length. Unlike an outage, the conversation may be the cause."""


class ChatModel(SharedResource):
    """A model behind an OpenAI-compatible chat API. It gives text, and no token ids.

    Give it to an `Engine` as the policy, or use it as `async with ChatModel(url, model) as chat`.

    `url` is the API's base, which usually ends in /v1. `model` may be left out if the API lists only one.
    Only as an engine's policy does `api_key` default to ROLLGYM_API_KEY, and "" then sends none. A request
    is retried for `patience` seconds, and each try has `timeout` seconds in all. `extra` adds fields to each.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        patience: float = 60.0,
        timeout: float = 1800.0,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = ChatSettings(parse_url(url), model, api_key, patience, timeout, dict(extra or {}))
        self.client = ChatClient(self.settings)
        super().__init__()

    async def _open(self) -> None:
        await self.client.start()

    async def _close(self) -> None:
        await self.client.aclose()

    async def reply(
        self,
        messages: str | Iterable[Message | Mapping[str, Any]],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
    ) -> str:
        """The model's next message, without its thought. A setting left unset is the API's own.

        Raises `TooLong` if the conversation is more than the model can read, and `Refused` if its system
        messages alone are, or for a content filter or a spent quota. Raises `Unavailable` in an outage, and
        for a reply that is empty or cut off.
        """
        conversation = (Message("user", messages),) if isinstance(messages, str) else to_messages(messages)
        given = {"temperature": temperature, "seed": seed}
        fields = {name: value for name, value in given.items() if value is not None}
        completion = await self.client.complete(ChatRequest(conversation, fields, max_tokens))
        name = self.client.model
        if completion is None:
            await self._too_long(conversation)
        usage = completion.usage
        # A reply that rambles to the end of a roomy context is this model's own doing.
        if completion.finish == "context" and not (usage and usage.completion_tokens > usage.prompt_tokens):
            await self._too_long(conversation)
        if completion.finish != "stop":
            raise CutOff(f"the reply of {name} was cut off by a limit on its length")
        if completion.rejected:
            raise Unavailable(f"{name} wrote a tool call in place of a reply")
        text = completion.text[completion.thought_end :]
        if not text.strip():
            raise Unavailable(f"the reply of {name} is empty")
        return text.strip()

    async def _too_long(self, conversation: Sequence[Message]) -> NoReturn:
        """Blames the policy, unless the system messages leave no room even for a word of its own."""
        name = self.client.model
        if setup := [message for message in conversation if message.role in _SETUP_ROLES]:
            least = ChatRequest([*setup, Message("user", "Hello")], {}, _FEWEST_TOKENS)
            if len(setup) == len(conversation) or await self.client.complete(least) is None:
                raise Refused(f"the system prompt alone is too long for {name}; shorten it")
        raise TooLong(f"the conversation is too long for {name}")
