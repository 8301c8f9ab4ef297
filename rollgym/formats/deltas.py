r"""Derives, from a model's own chat template, the *delta*: the text that new messages add to a finished turn.

History is never rendered again: templates rewrite it (Qwen3 deletes old thoughts), and text does not
tokenise back to the ids that were sampled. Instead the new messages are rendered after a stand-in
conversation, and the delta is what follows the stand-in's last turn. For the user's "Go on." under Qwen2.5:

    …<|im_start|>assistant\nreply<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n
    ╰──────── stand-in ─────────╯╰─────────────────────────────── delta ───────────────────────────────╯
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from rollgym.core.records import Call, Markup, spans_of
from rollgym.core.task import Message
from rollgym.errors import InputError
from rollgym.formats.pieces import CALL_ID, KEY, WORD
from rollgym.formats.samples import Samples
from rollgym.formats.template import ASKING, ChatTemplate, calling

# Noncharacters, which Unicode keeps for a program's own use.
_REPLY = "reply\ufdd0"
_BOUNDARY = "\ufdd1"
#: No name or id can hold it, since it has a space.
_LAST_VALUE = "zqlast zqvalue"

Spans = list[tuple[str, bool]]


class Deltas:
    def __init__(self, template: ChatTemplate, samples: Samples | None) -> None:
        """`samples` is None unless calls are native and the template writes them."""
        self._template, self._samples = template, samples
        self._tokenizer = template.tokenizer
        self._checked: set[tuple[str, bool]] = set()
        self._calls_closing = lru_cache(256)(self._render_calls_closing)

    def delta(self, messages: Sequence[Message], calls: Sequence[Call], *, again: bool) -> Spans:
        """The (text, trusted) spans from the end of a turn that made `calls` to the start of the next.

        `again` says that this role has spoken before, which DeepSeek's template renders differently.
        """
        role = messages[0].role
        marked = [replace(message, content=self._mark_controls(message.content)) for message in messages]
        if self._samples and calls and role == "tool":
            delta = self._after_calls(self._samples, marked, calls, again)
        else:
            earlier = [Message("assistant", "reply"), Message(role, "result")] if again else []
            conversation = [ASKING, *earlier, Message("assistant", _REPLY), *marked]
            _, found, delta = self._template.render(conversation).partition(_REPLY)
            if not found:
                raise self._unusable(role, "it leaves out the assistant's reply")
        return [(text, n % 2 == 0) for n, text in enumerate(delta.split(_BOUNDARY))]

    def check(self, role: str, *, after_calls: bool) -> None:
        """Compare the deltas for this role with full renders of a conversation of several rounds."""
        samples = self._samples if after_calls and role == "tool" else None
        if (role, bool(samples)) in self._checked:
            return
        conversation = [Message("user", "What is two and two?")]
        for n, word in enumerate(("First", "Second", "Third")):
            calls = self._sample_calls(samples, n) if samples else []
            results = [Message(role, f"{word} result {k}") for k in range(len(calls) or 1)]
            conversation += [calling(calls) if calls else Message("assistant", f"{word} reply"), *results]
            spans = self.delta(results, calls, again=n > 0)
            delta, full = "".join(text for text, _ in spans), self._template.render(conversation)
            if any(result.content not in delta for result in results):
                raise self._unusable(role, "it leaves such messages out")
            if not full.endswith(delta if calls else f"{word} reply{delta}"):
                raise self._unusable(role, f"a full render ends {full[-len(delta) - 12 :]!r}, not {delta!r}")
            # A call's last characters and the white space after them may make one token.
            ids = self._tokenizer.encode([(delta.lstrip(), True)] if calls else spans)
            if self._tokenizer.encode_prompt(full)[-len(ids) :] != ids:
                raise self._unusable(
                    role,
                    f"{delta!r} has other ids within a full render, as happens when the template's "
                    "markers are not tokens of this tokenizer",
                )
        self._checked.add((role, bool(samples)))

    def _sample_calls(self, samples: Samples, turn: int) -> list[Call]:
        name = next((tool.name for tool in self._template.tools), "unknown")
        style = self._template.style
        assert style is not None
        count = 2 if samples.parallel and turn == 1 else 1
        return [Call(name, {KEY: "value"}, id=style.id_for(name, 2 * turn + k)) for k in range(count)]

    def _after_calls(
        self, samples: Samples, messages: Sequence[Message], calls: Sequence[Call], again: bool
    ) -> str:
        """Of the model's calls, only harmless names and ids reach the template, whose output is trusted."""
        heads = tuple(
            (
                call.name if re.fullmatch(WORD, call.name) else "unknown",
                call.id if re.fullmatch(CALL_ID, call.id or "") else None,
            )
            for call in (calls if samples.parallel else calls[:1])
        )
        rest = self._template.render([*_stand_in(heads, again), *messages])
        rest = rest.partition(_LAST_VALUE)[2]
        closing = self._calls_closing(samples, heads, again)
        if not rest.startswith(closing):
            raise self._unusable("tool", "it writes a call differently once a result follows")
        return rest.removeprefix(closing)

    def _render_calls_closing(
        self, samples: Samples, heads: tuple[tuple[str, str | None], ...], again: bool
    ) -> str:
        """What the model itself writes after its last argument."""
        alone = self._template.render(_stand_in(heads, again), prompt=False)
        return samples.without_end(alone.partition(_LAST_VALUE)[2])

    def _mark_controls(self, content: str) -> str:
        """Mark the control tokens in a message, so that they can be told from the template's own."""
        spans = spans_of(content)
        return "".join(span.text if isinstance(span, Markup) else self._mark_text(span) for span in spans)

    def _mark_text(self, content: str) -> str:
        content = content.replace(_BOUNDARY, "\ufffd")
        pieces, at = [], 0
        for start, end, _ in self._tokenizer.find_controls(content):
            pieces += [content[at:start], content[start:end]]
            at = end
        return _BOUNDARY.join([*pieces, content[at:]])

    def _unusable(self, role: str, why: str) -> InputError:
        return InputError(
            f"cannot append {role!r} messages with the chat template of {self._tokenizer.name}: {why}. "
            "Use another role, or inline observations."
        )


def _stand_in(heads: Sequence[tuple[str, str | None]], again: bool) -> list[Message]:
    """A conversation whose last turn makes calls with these names and ids."""
    calls = [Call(name, {KEY: "value"}, id=call_id) for name, call_id in heads]
    calls[-1] = replace(calls[-1], arguments={KEY: _LAST_VALUE})
    earlier = [calling([Call(calls[0].name, {KEY: "value"})]), Message("tool", "result")] if again else []
    return [ASKING, *earlier, calling(calls)]
