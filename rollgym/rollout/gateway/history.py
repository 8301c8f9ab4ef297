"""Finds the earlier turn that a request continues, or says why there is none."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.gateway.neutral import AgentMessage, AgentRequest, AgentTool, RequestRefused
from rollgym.rollout.segments import EpisodeSequence

Cause = Literal["branch", "repeat", "edit", "tools", "thought", "ambiguous", "new"]


@dataclass(eq=False)
class StoredTurn:
    """One request. The fields after `sequence` are set once it has its reply."""

    id: str
    instructions: str
    tools: tuple[AgentTool, ...]
    #: What was asked, with each earlier turn as the model wrote it.
    messages: Sequence[AgentMessage]
    sequence: TokenSequence
    reply: AgentMessage | None = None
    #: The reply's calls, with the model's own ids for them.
    written_calls: tuple[Call, ...] = ()
    #: How many of the sequence's segments there were at the turn's end, and when that was.
    end: int = 0
    ended_at: float = 0.0
    #: Whether a later request has taken the place after this turn in its sequence.
    continued: bool = False

    @property
    def conversation(self) -> list[AgentMessage]:
        assert self.reply is not None
        return [*self.messages, self.reply]

    @property
    def checksum(self) -> int:
        """Of all the ids up to the turn's end."""
        last = self.sequence.segments[self.end - 1]
        assert last.origin == "policy"
        return last.crc


class Placement(NamedTuple):
    #: The turn whose ids the request goes on from. With None, it is rendered afresh.
    parent: StoredTurn | None
    #: Why it begins a sequence. None if it extends its parent's, or is the episode's first.
    cause: Cause | None


class History:
    """One role's turns. They are matched by what they say, so a client may respell a call's JSON."""

    def __init__(self, keep_thoughts: bool) -> None:
        self._keep_thoughts = keep_thoughts
        self._by_id: dict[str, StoredTurn] = {}
        self._by_length: defaultdict[int, list[StoredTurn]] = defaultdict(list)

    def add(self, turn: StoredTurn) -> None:
        self._by_id[turn.id] = turn
        self._by_length[len(turn.messages)].append(turn)

    def reply(self, turn_id: str) -> AgentMessage | None:
        turn = self._by_id.get(turn_id)
        return turn.reply if turn else None

    def complete(self, request: AgentRequest) -> AgentRequest:
        """The request with its whole conversation, in the form in which turns are compared."""
        messages = list(request.messages)
        if request.previous is not None:
            earlier = self._by_id.get(request.previous)
            if earlier is None or earlier.reply is None:
                raise RequestRefused(
                    "this episode has no such previous response", field="previous_response_id"
                )
            messages[:0] = earlier.conversation
        if not messages or messages[-1].role == "assistant":
            raise RequestRefused(
                "the conversation must end with a message for the model to answer", field="messages"
            )
        return replace(request, messages=_tidy(messages))

    def place(self, request: AgentRequest) -> Placement:
        if not self._by_id:
            return Placement(None, None)
        messages = request.messages
        last = next((at for at in reversed(range(len(messages))) if messages[at].role == "assistant"), -1)
        echo = messages[: last + 1]
        echoed = [turn for turn in self._by_length.get(last, ()) if _echoes(echo, turn, request)]
        usable = [turn for turn in echoed if turn.tools == request.tools]
        thoughtful = [turn for turn in usable if self._keep_thoughts or _same_thoughts(echo, turn)]
        parent = _the_only(thoughtful, echo)
        if parent is not None and not parent.continued:
            return Placement(parent, None)
        if self._was_asked(request):
            return Placement(parent, "repeat")
        if parent is not None:
            return Placement(parent, "branch")
        if thoughtful:
            return Placement(None, "ambiguous")
        if usable:
            return Placement(None, "thought")
        if echoed:
            return Placement(None, "tools")
        return Placement(None, "edit" if echo and self._is_related(messages) else "new")

    def _was_asked(self, request: AgentRequest) -> bool:
        return any(
            (turn.instructions, turn.tools) == (request.instructions, request.tools)
            and all(map(_says_the_same, request.messages, turn.messages))
            for turn in self._by_length.get(len(request.messages), ())
        )

    def _is_related(self, messages: Sequence[AgentMessage]) -> bool:
        """Whether it opens with an earlier request's question, or holds an earlier reply."""
        question = _question(messages)
        turns = self._by_id.values()
        if any(_question(turn.messages) == question for turn in turns):
            return True
        replies = [turn.reply for turn in turns if turn.reply]
        return any(_says_the_same(message, reply) for message in messages for reply in replies)


def _echoes(echo: Sequence[AgentMessage], turn: StoredTurn, request: AgentRequest) -> bool:
    if turn.reply is None or turn.instructions != request.instructions:
        return False
    return all(map(_says_the_same, echo, turn.conversation))


def _says_the_same(sent: AgentMessage, stored: AgentMessage) -> bool:
    """A client may drop a thought, give calls other ids, and put back the stop text that a reply lacks."""
    if sent == stored:
        return True
    if sent.role != stored.role:
        return False
    if sent.role != "assistant":
        return sent.text == stored.text
    if sent.thought not in ("", stored.thought):
        return False
    if sent.text != stored.text and not (stored.stop and _without(sent.text, stored.stop) == stored.text):
        return False
    return sent.calls == stored.calls or _without_ids(sent.calls) == _without_ids(stored.calls)


def _without(text: str, stop: str) -> str:
    return text.removesuffix(stop.strip()).rstrip()


def _without_ids(calls: Sequence[Call]) -> list[Call]:
    return [replace(call, id=None) for call in calls]


def _same_thoughts(echo: Sequence[AgentMessage], turn: StoredTurn) -> bool:
    return all(sent.thought == stored.thought for sent, stored in zip(echo, turn.conversation, strict=True))


def _the_only(turns: list[StoredTurn], echo: Sequence[AgentMessage]) -> StoredTurn | None:
    """Several turns may say the same after different thoughts. Only their calls' ids tell them apart."""
    if len(turns) > 1:
        turns = [turn for turn in turns if _call_ids(turn.conversation) == _call_ids(echo)] or turns
    if len({turn.checksum for turn in turns}) != 1:
        return None
    return min(turns, key=lambda turn: turn.continued)


def _call_ids(messages: Sequence[AgentMessage]) -> list[str | None]:
    return [call.id for message in messages for call in message.calls]


def _question(messages: Sequence[AgentMessage]) -> str | None:
    return next((message.text for message in messages if message.role == "user"), None)


def _tidy(messages: Sequence[AgentMessage]) -> list[AgentMessage]:
    """Results go in the order of their calls, since most templates show the model no ids."""
    tidy = [_tidy_turn(message) if message.role == "assistant" else message for message in messages]
    for at, message in enumerate(messages):
        if len(message.calls) > 1:
            order = {call.id: place for place, call in enumerate(message.calls)}
            results = list(takewhile(lambda later: later.role == "tool", islice(tidy, at + 1, None)))
            results.sort(key=lambda result: order.get(result.call_id, len(order)))
            tidy[at + 1 : at + 1 + len(results)] = results
    return tidy


def _tidy_turn(message: AgentMessage) -> AgentMessage:
    """Some clients send a thought back as part of the text."""
    text, thought = message.text.strip(), message.thought
    if text.startswith(OPEN) and CLOSE in text:
        thought, _, text = text.removeprefix(OPEN).partition(CLOSE)
    return replace(message, text=text.strip(), thought=thought.strip())


def fork_metrics(sequences: Sequence[EpisodeSequence]) -> dict[str, float]:
    """Every episode has every name, so that a mean over episodes is the rate."""
    causes = [sequence.cause for sequence in sequences]
    metrics = {f"forks_{cause}": float(causes.count(cause)) for cause in get_args(Cause)}
    return metrics | {"repeated_share": _repeated_share(sequences)}


def _repeated_share(sequences: Sequence[EpisodeSequence]) -> float:
    """The share of all tokens that a trainer would save if it computed each common start once."""
    if len(sequences) < 2:
        return 0.0
    # In sorted order, each shares its longest start with a neighbour.
    ordered = sorted(sequence.prompt_ids + sequence.response_ids for sequence in sequences)
    repeated = sum(_common_start(first, second) for first, second in pairwise(ordered))
    return repeated / sum(map(len, ordered))


def _common_start(first: list[int], second: list[int]) -> int:
    def differs(at: int) -> bool:
        return first[: at + 1] != second[: at + 1]

    return bisect_left(range(min(len(first), len(second))), True, key=differs)
