"""Turns a transcript into a reward model's input, and says what a scorer asks of that model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from jinja2 import TemplateError

from rollgym.core.task import Message, valid_text
from rollgym.core.transcript import Transcript
from rollgym.errors import InputError, first_line
from rollgym.policies.tokenizer import Tokenizer
from rollgym.scorers.formats import ScorerFormat

# A noncharacter, which Unicode keeps for a program's own use.
_SLOT = "\ufdd0"
_AS_TEXT = {"split_special_tokens": True, "verbose": False}


class TextSpan(NamedTuple):
    text: str
    #: From the format, and not from a question or a response.
    trusted: bool
    is_tag: bool = False


class Input(NamedTuple):
    ids: list[int]
    #: Where scores are read.
    positions: list[int]
    #: Which text of a pair each id is from, for models that ask.
    types: list[int] | None = None
    #: The step that the first position scores. A step that several inputs score gets the lowest.
    first_step: int = 0


class TranscriptEncoder:
    def __init__(self, tokenizer: Any, layout: ScorerFormat, limit: int) -> None:
        """`tokenizer` is ours or transformers', and `limit` the most ids in one input."""
        source = tokenizer.source if isinstance(tokenizer, Tokenizer) else tokenizer
        self._source, self._format, self._limit = source, layout, limit
        if layout.template == "chat" and not source.chat_template:
            raise InputError(
                f"{source.name_or_path} has no chat template; name its format, such as pair or response"
            )
        # Text and pairs for a classifier get the tokenizer's own wrapping, such as [CLS] and [SEP].
        self._wrapped = layout.template != "chat" and not (layout.step_tag or layout.candidates)
        self.candidates: tuple[int, ...] = ()
        if not self._wrapped:
            self._tokenizer = Tokenizer.load(tokenizer)
            self.candidates = tuple(map(self._one_id, layout.candidates or ()))
            self._tag = self._tag_ids(layout.step_tag) if layout.step_tag else []

    def spans(self, transcript: Transcript) -> list[TextSpan]:
        layout, question = self._format, [TextSpan(transcript.question, False)]
        response = [TextSpan(transcript.response, False)]
        if layout.step_tag:
            tag, joiner = TextSpan(layout.step_tag, True, True), TextSpan(layout.step_joiner, True)
            response = [span for step in transcript.steps for span in (joiner, TextSpan(step, False), tag)][
                1:
            ]
        if layout.template == "pair":
            return question + response
        if layout.template != "chat":
            parts = {"{question}": question, "{response}": response}
            pieces = re.split(r"(\{question\}|\{response\})", layout.template)
            return [span for piece in pieces for span in parts.get(piece, [TextSpan(piece, True)])]
        turns = [(turn.role, [TextSpan(turn.content, False)]) for turn in transcript.turns]
        return self._chat(
            [("user", question), *([("assistant", response)] if layout.step_tag or not turns else turns)]
        )

    def encode(self, transcript: Transcript, limit: int | None = None) -> tuple[list[Input], bool]:
        """The inputs that score every step, and whether the transcript had to be cut into windows."""
        whole, limit = self._whole(transcript), limit or self._limit
        if not whole.positions:
            return [], False
        # In a causal model, what follows the last score changes nothing.
        early = [at for at in whole.positions if at < limit]
        inputs = [Input(whole.ids[:limit], early, whole.types)] if early else []
        if early == whole.positions:
            return inputs, False
        if self._format.overlong == "error":
            raise InputError(
                f"the scorer's input has {whole.positions[-1] + 1} tokens, over its limit of {limit}"
            )
        unanswered = self._whole(Transcript(transcript.question, (), ())).ids
        start = min(_common_length(whole.ids, unanswered), whole.positions[0])
        closing = (
            len(self._tag) if self._format.step_tag else _common_length(whole.ids[::-1], unanswered[::-1])
        )
        unread = early[-1] + 1 if early else start
        for step, at in enumerate(whole.positions[len(early) :], len(early)):
            for window in _windows(start, unread, at + 1, closing, limit):
                types = whole.types and [whole.types[n] for n in window]
                inputs.append(Input([whole.ids[n] for n in window], [len(window) - 1], types, step))
            unread = at + 1
        return inputs, True

    def _whole(self, transcript: Transcript) -> Input:
        """The input for a model without a limit."""
        spans, types = self.spans(transcript), None
        if self._format.template == "pair":
            # In lists, or an empty response would be taken for no second text.
            found = self._source(*([valid_text(span.text)] for span in spans), **_AS_TEXT)
            [ids], [types] = found.input_ids, found.get("token_type_ids", [None])
        elif self._wrapped:
            ids = self._source(valid_text("".join(span.text for span in spans)), **_AS_TEXT).input_ids
        else:
            ids, positions = self._with_positions(spans)
            if self._format.step_tag:
                return Input(ids, positions)
        # A decoder's tokenizer adds nothing, and a model cannot read nothing.
        ids = ids or [self._source.eos_token_id]
        return Input(ids, [len(ids) - 1], types)

    def _chat(self, turns: list[tuple[str, list[TextSpan]]]) -> list[TextSpan]:
        messages = [Message(role, f"{_SLOT}{n}{_SLOT}") for n, (role, _) in enumerate(turns)]
        if self._format.system:
            messages.insert(0, Message("system", self._format.system))
        chat = [{"role": message.role, "content": message.content} for message in messages]
        try:
            pieces = self._source.apply_chat_template(chat, tokenize=False).split(_SLOT)
        except TemplateError as error:
            raise InputError(f"the scorer's chat template refuses the episode: {first_line(error)}") from None
        if pieces[1::2] != [str(n) for n in range(len(turns))]:
            raise InputError(f"the scorer's chat template leaves out one of {[role for role, _ in turns]}")
        filled = (
            turns[int(piece)][1] if n % 2 else [TextSpan(piece, True)] for n, piece in enumerate(pieces)
        )
        return [span for spans in filled for span in spans]

    def _with_positions(self, spans: Sequence[TextSpan]) -> tuple[list[int], list[int]]:
        """Tags are tokenised apart, so that none can merge with a step, and their places are known."""
        ids: list[int] = []
        positions, pending = [], list[TextSpan]()
        for span in (*spans, None):
            if span and not span.is_tag:
                pending.append(span)
                continue
            ids += self._tokenizer.encode(s[:2] for s in pending) if ids else self._opening(pending)
            pending = []
            if span:
                ids += self._tag
                positions.append(len(ids) - 1)
        return ids, positions

    def _opening(self, spans: Sequence[TextSpan]) -> list[int]:
        tokenizer, text = self._tokenizer, "".join(span.text for span in spans)
        add_bos = self._format.template != "chat"
        ours = sum(len(tokenizer.find_controls(span.text)) for span in spans if span.trusted)
        if len(tokenizer.find_controls(text)) == ours:
            return tokenizer.encode_prompt(text, add_bos=add_bos)
        return tokenizer.encode_prompt("", add_bos=add_bos) + tokenizer.encode(span[:2] for span in spans)

    def _one_id(self, text: str) -> int:
        ids = self._tokenizer.encode([(text, True)])
        if len(ids) != 1 or ids[0] == self._source.unk_token_id:
            raise InputError(f"the candidate {text!r} is not one token of {self._tokenizer.name}")
        return ids[0]

    def _tag_ids(self, tag: str) -> list[int]:
        ids = self._tokenizer.encode([(tag, True)])
        in_pieces = re.fullmatch(r"<[^<>\s]+>", tag) and len(ids) > 1
        if in_pieces or self._tokenizer.decode(ids) != tag:
            raise InputError(
                f"{self._tokenizer.name} has no token for the step tag {tag!r}; is the format its own?"
            )
        return ids


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _windows(start: int, unread: int, end: int, closing: int, limit: int) -> Iterator[list[int]]:
    """Overlapping windows of `limit` positions that hold all from `unread` to `end`, where a score is.

    Each begins with the question, which ends at `start`, and ends with the format's `closing` tokens.
    """
    question = list(range(start))
    if (kept := max(limit // 2, limit - (end - start))) < start:
        del question[kept // 2 : start - (kept - kept // 2)]
    room = limit - len(question)
    ending = range(end - min(closing, room // 2), end)
    width = room - len(ending)
    for at in range(unread, end - room, width - width // 4):
        yield [*question, *range(at, at + width), *ending]
    yield [*question, *range(end - room, end)]


class ScorerModel(NamedTuple):
    """What a back end found out when it started."""

    name: str
    tokenizer: Any
    max_tokens: int | None
    #: A classifier's labels, where they are known.
    labels: list[str] | None
    #: Changes whenever the model's files do. None where they cannot be seen.
    files: str | None = None


class Backend(ABC):
    """What a scorer asks of a model."""

    @abstractmethod
    async def start(self, tokenizer: Any) -> ScorerModel:
        """`tokenizer` is a name to use in place of the model's own."""

    @abstractmethod
    async def read(self, given: Input, candidates: tuple[int, ...]) -> list[list[float]]:
        """For each position, the candidates' logits, up to a constant; or with none, the head's outputs.

        Raises `TooLong` if the input is more than the model takes.
        """

    @abstractmethod
    async def aclose(self) -> None: ...


def load_tokenizer(name: Any) -> Any:
    from transformers import AutoTokenizer

    if hasattr(name, "convert_ids_to_tokens"):
        return name
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the scorer's tokenizer {name!r}: {first_line(error)}") from None


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[n]) for n in range(config.num_labels)]
