"""Tokenises what an environment says, once, within the observation limit."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollgym.core.records import Call, MarkedText, Markup, Observation, Spans
from rollgym.core.settings import Limits
from rollgym.core.task import Message, Rendered, valid_text
from rollgym.core.thoughts import OPEN
from rollgym.errors import InputError
from rollgym.formats.chat_format import ChatFormat
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.segments import EnvSegment, Segment, checksum

_CALL_KEYS = ("tool_calls", "tool_call_id", "name")
_CLOSING_TAG = re.compile(r"</[\w.-]+>\s*\Z")
#: Text of up to this many characters is always tokenised whole.
WHOLE_CHARACTERS = 1 << 17
_CHARACTERS_A_TOKEN = 8
# So that the tokens which are kept lie well before the cut, where it cannot have changed them.
_SPARE_TOKENS = 256
# Enough for a closing tag, which a cut observation keeps.
_TAIL_CHARACTERS = 64


class TooManyMessages(Exception):
    """Even empty, they are over the limit. The model can cause this, by making many calls at once."""


class PromptTooLong(InputError):
    """A prompt is over its limit. Its task is to be filtered out."""


class TokenisedPrompt(NamedTuple):
    ids: tuple[int, ...] = ()
    crc: int = 0
    opens_thought: bool = False
    #: How many tokens the limit took.
    cut: int = 0
    #: Empty for a prompt that came rendered.
    messages: tuple[Message, ...] = ()
    #: What the template was told of the tools.
    tools: tuple[dict[str, Any], ...] = ()


class Framing:
    """Turns prompts and observations into ids, under one set of limits."""

    def __init__(self, tokenizer: Tokenizer, chat: ChatFormat, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._limits, self._cap = limits, limits.observation_tokens
        self._last_prompt: tuple[Observation, TokenisedPrompt] | None = None

    def under(self, limits: Limits) -> "Framing":
        return self if limits == self._limits else Framing(self._tokenizer, self._chat, limits)

    def using(self, chat: ChatFormat) -> "Framing":
        return Framing(self._tokenizer, chat, self._limits)

    def prompt(self, observation: Observation) -> TokenisedPrompt:
        # The samples of a group start one after another, with the same prompt.
        if self._last_prompt is None or self._last_prompt[0] != observation:
            bare = replace(observation, prefill="")
            if isinstance(observation.content, Rendered):
                text, add_bos, messages = observation.content.text, False, observation.messages
            else:
                messages = observation.messages or (Message("user", bare.text),)
                text = self._chat.prompt(messages)
                add_bos = not self._chat.template.exists
            text = _with_prefill(text, observation.prefill)
            whole = tuple(self._tokenizer.encode_prompt(text, add_bos=add_bos))
            ids = self.fit(whole)
            prompt = TokenisedPrompt(
                ids,
                checksum(ids),
                self._chat.markers.opens(text),
                len(whole) - len(ids),
                _storable(messages, _CALL_KEYS),
                self._chat.template.declared,
            )
            self._last_prompt = observation, prompt
        return self._last_prompt[1]

    def later_prompt(self, observation: Observation) -> TokenisedPrompt:
        """A new context. Unlike a task's prompt it holds models' and tools' words, so these stay text."""
        if isinstance(observation.content, Rendered):
            messages, spans, add_bos = observation.messages, [(observation.content.text, True)], False
        else:
            messages = observation.messages or (Message("user", MarkedText.of(observation.spans)),)
            spans, add_bos = self._chat.prompt_spans(messages), not self._chat.template.exists
        spans[-1] = _with_prefill(spans[-1][0], observation.prefill), True
        if len(spans) == 1:
            ids = self._tokenizer.encode_prompt(spans[0][0], add_bos=add_bos)
        else:
            ids = self._tokenizer.encode_prompt("", add_bos=add_bos) + self._tokenizer.encode(spans)
        opens_thought = self._chat.markers.opens(spans[-1][0])
        stored = _storable(messages, _CALL_KEYS)
        return TokenisedPrompt(
            tuple(ids), checksum(ids), opens_thought, 0, stored, self._chat.template.declared
        )

    def fit(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """An episode's first prompt, within its limit."""
        cap, rule = self._limits.prompt_tokens, self._limits.overlong or "error"
        if cap is None or len(ids) <= cap:
            return ids
        if rule in ("error", "filter"):
            raise self.prompt_refusal(str(len(ids)))
        head = {"left": 0, "middle": cap // 2, "right": cap}[rule]
        return ids[:head] + ids[len(ids) - (cap - head) :]

    def prompt_refusal(self, count: str) -> InputError:
        return (PromptTooLong if self._limits.overlong == "filter" else InputError)(
            f"the prompt has {count} tokens, over the limit of {self._limits.prompt_tokens}; "
            "`overlong` can filter out such tasks, or cut their prompts"
        )

    def observation(
        self,
        observation: Observation,
        before: Sequence[Segment],
        seconds: float,
        calls: int,
        made: Sequence[Call] = (),
        note: str = "",
    ) -> EnvSegment:
        """Tokenise what answers a turn.

        `calls` counts the calls that it answers, and `made` are the last turn's native ones.
        `note` is text at the observation's start that the limit does not count.
        """
        if observation.prefill:
            raise InputError("only the observation from `areset` can have a prefill, or one that restarts")
        if messages := observation.messages:
            ids, cut = self._messages(messages, before, made, note)
        else:
            ids, cut = self._inline(observation.spans, note)
        return EnvSegment(
            ids=tuple(ids),
            text=self._tokenizer.decode(ids),
            seconds=seconds,
            cut=cut,
            messages=_storable(messages),
            calls=calls,
        )

    def _inline(self, spans: Spans, note: str) -> tuple[list[int], int]:
        pairs = [(span.text, True) if isinstance(span, Markup) else (span, False) for span in spans]
        ids = self._tokenizer.encode(pairs)
        if self._cap is None or len(ids) <= self._cap:
            return ids, 0
        cap = self._cap + len(self._tokenizer.encode_text(note))
        if len(ids) <= cap:
            return ids, 0
        last, trusted = pairs[-1]
        closing = self._tokenizer.encode([(last if trusted else _split_closing(last)[1], trusted)])
        opening = self._tokenizer.encode(pairs[:1]) if pairs[0][1] and len(pairs) > 1 else []
        if len(opening) + len(closing) > self._cap:
            raise self._too_small(len(opening) + len(closing))
        kept = self._head(ids, cap - len(closing)) + closing
        return kept, len(ids) - len(kept)

    def _messages(
        self, messages: Sequence[Message], before: Sequence[Segment], made: Sequence[Call], note: str
    ) -> tuple[list[int], int]:
        ids = whole = self._join(messages, before, made)
        if self._cap is None or len(ids) <= self._cap:
            return ids, 0
        cap = self._cap
        if note:
            messages = [replace(messages[0], content=messages[0].content.removeprefix(note)), *messages[1:]]
            cap += len(whole) - len(self._join(messages, before, made))
        parts = [_split_closing(message.content) for message in messages]
        bodies = [self._tokenizer.encode_text(body) for body, _ in parts]
        share = min(self._cap, max(map(len, bodies)))
        # The longest messages give way first. A template may escape text, so the result is measured.
        while (excess := len(ids) - cap) > 0:
            if ids is not whole:
                if share == 0:
                    raise TooManyMessages if len(messages) > 1 else self._too_small(len(ids))
                step = -(-excess // sum(len(body) >= share for body in bodies))
                share -= min(step, -(-share // 2))
            shortened = [
                replace(message, content=self._tokenizer.decode(self._head(body, share)) + closing)
                for message, body, (_, closing) in zip(messages, bodies, parts, strict=True)
            ]
            shortened[0] = replace(shortened[0], content=note + shortened[0].content)
            ids = self._join(shortened, before, made)
        return ids, len(whole) - len(ids)

    def _join(
        self, messages: Sequence[Message], before: Sequence[Segment], made: Sequence[Call]
    ) -> list[int]:
        again = any(segment.origin == "env" and segment.role == messages[0].role for segment in before)
        ids = self._tokenizer.encode(self._chat.delta(messages, made, again=again))
        turn = before[-1]
        if turn.origin == "policy" and turn.finish == "eos":
            return ids[self._chat.already_written(ids, turn.ids[-1]) :]
        return ids

    def _head(self, ids: list[int], count: int) -> list[int]:
        """At most `count` ids, without a character that the cut would split."""
        if count >= len(ids):
            return ids
        for end in range(count, max(0, count - 4), -1):
            if not self._tokenizer.decode(ids[max(0, end - 4) : end]).endswith("\ufffd"):
                return ids[:end]
        return ids[:count]

    def _too_small(self, needed: int) -> InputError:
        return InputError(f"observations are limited to {self._cap} tokens, but their markup needs {needed}")


def _with_prefill(prompt: str, prefill: str) -> str:
    if prompt.rstrip().endswith(OPEN) and prefill.startswith(OPEN):
        prompt = prompt.rstrip().removesuffix(OPEN)  # or the thought would be opened twice
    return prompt + prefill


def _storable(messages: Sequence[Message], keys: Sequence[str] = ()) -> tuple[Message, ...]:
    """Each message's role and plain text, and of the keys that only a template reads, `keys`."""
    return tuple(
        Message(
            message.role,
            valid_text(str(message.content)),
            {key: message.extra[key] for key in keys if key in message.extra},
        )
        for message in messages
    )


def _split_closing(text: str) -> tuple[str, str]:
    match = _CLOSING_TAG.search(text, max(0, len(text) - 64))
    return (text[: match.start()], match[0]) if match else (text, "")


def is_oversize(observation: Observation) -> bool:
    """Whether to shorten an observation before it is tokenised, which could take a minute and a gigabyte.

    What is left is still over the limit, so the limits treat it as they would have treated the whole.
    """
    texts = [message.content for message in observation.messages] or map(_text, observation.spans)
    return sum(map(len, texts)) > WHOLE_CHARACTERS


def is_far_over(texts: Iterable[str], tokens: int, tokenizer: Tokenizer) -> bool:
    """Whether huge texts surely hold more than `tokens`. It tokenises no more of them than that takes."""
    text, step = "\n".join(texts), WHOLE_CHARACTERS // 4
    if len(text) <= max(WHOLE_CHARACTERS, _CHARACTERS_A_TOKEN * tokens):
        return False
    # A piece may have a few tokens more than it has within the whole.
    counts = (len(tokenizer.encode_text(text[at : at + step])) - 4 for at in range(0, len(text), step))
    return any(count > tokens + _SPARE_TOKENS for count in accumulate(counts))


def shorten(observation: Observation, tokens: int, tokenizer: Tokenizer) -> tuple[Observation, int]:
    """The observation with well over `tokens` tokens left, and an estimate of how many were dropped."""
    if not observation.messages:
        spans, dropped = _shorten_spans(observation.spans, tokens, tokenizer)
        return replace(observation, content=spans), dropped
    messages, total = [], 0
    for message in observation.messages:
        spans, dropped = _shorten_spans((message.content,), tokens, tokenizer)
        messages.append(replace(message, content="".join(map(_text, spans))) if dropped else message)
        total += dropped
    return replace(observation, content=tuple(messages)), total


def _shorten_spans(spans: Spans, tokens: int, tokenizer: Tokenizer) -> tuple[Spans, int]:
    length = sum(len(_text(span)) for span in spans)
    characters = max(WHOLE_CHARACTERS // 2, _CHARACTERS_A_TOKEN * (tokens + _SPARE_TOKENS))
    while 2 * characters < length:
        head = _head(spans, characters)
        count = len(tokenizer.encode((_text(span), isinstance(span, Markup)) for span in head))
        if count > tokens + _SPARE_TOKENS:
            last = spans[-1]
            tail = last if isinstance(last, Markup) else last[-_TAIL_CHARACTERS:]
            return (*head, tail), round(count * (length - characters) / characters)
        characters *= 2
    return spans, 0


def _head(spans: Spans, characters: int) -> Spans:
    kept: list[str | Markup] = []
    for span in spans:
        if len(_text(span)) >= characters:
            return (*kept, Markup(span.text[:characters]) if isinstance(span, Markup) else span[:characters])
        kept.append(span)
        characters -= len(_text(span))
    return tuple(kept)


def _text(span: str | Markup) -> str:
    return span if isinstance(span, str) else span.text
