"""The episode loop: generate, cut at the tag, step, append."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rollgym.core.choices import Trie
from rollgym.core.records import Action, Call, Finish, Limits, Turn
from rollgym.core.tags import opens_thought
from rollgym.core.task import Message, Task, valid_text
from rollgym.envs.env import Env
from rollgym.envs.grading import grade
from rollgym.errors import InputError, Unavailable
from rollgym.policies.policy import Generation, Policy, Request, Sampling
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context import decoders as choosing
from rollgym.rollout.context.cutting import Written, cut
from rollgym.rollout.context.framing import Framing, TooManyMessages
from rollgym.rollout.judging import Judge
from rollgym.rollout.markers import marker_ids
from rollgym.rollout.trajectory import (
    MID_TURN,
    Checkpoint,
    EnvSegment,
    PolicySegment,
    Segment,
    Status,
    Trajectory,
    checksum,
)
from rollgym.rollout.transcripts import question_of

# A turn's cap when no limit is set and the policy does not know its context length.
_LAST_RESORT_TOKENS = 4096
_NOTHING = Generation([], [], "length")
#: The reason of an episode that paused between two steps.
STEP = "step"


def derive_seed(*parts: object) -> int:
    """31 bits, which every server takes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


@dataclass(frozen=True)
class Stage:
    """What all of an engine's episodes are played with."""

    policy: Policy
    tokenizer: Tokenizer
    framing: Framing
    limits: Limits
    sampling: Sampling
    parse_calls: Callable[[str], tuple[Call, ...]] | None
    tries: Mapping[str, Trie]
    judge: Judge | None


class Ending(NamedTuple):
    status: Status
    reason: str | None = None


class Room(NamedTuple):
    """How many tokens a generation may take, and which limit that is. None is the environment's own."""

    tokens: int
    limit: str | None


class Episode:
    def __init__(
        self,
        stage: Stage,
        env: Env,
        task: Task,
        sample: int,
        *,
        key: str,
        seed: int,
        should_abort: Callable[[], bool] | None,
        pause: str | None = None,
        branch: int | None = None,
    ) -> None:
        self._pause, self._branch = pause, branch
        self.key = key
        self._stage, self._env, self._task = stage, env, task
        self._sample, self._seed, self._should_abort = sample, seed, should_abort
        self._prompt: tuple[int, ...] = ()
        self._prompt_cut = 0
        self._messages: tuple[Message, ...] = ()
        self._segments: list[Segment] = []
        self._actions: list[Action] = []
        self._turn = Turn()
        self._thinking = False
        self._ranked: tuple[tuple[str, float], ...] = ()
        # An observation joins the trajectory only with the tokens that answer it.
        self._pending: EnvSegment | None = None
        # The prompt and the segments, as the next request will start.
        self._ids: list[int] = []
        self._crc = 0
        env.task = task

    async def play(self, resume: Trajectory | None) -> Trajectory:
        try:
            await (
                self._restore(resume, resume.checkpoint) if resume and resume.checkpoint else self._reset()
            )
            while (ending := await self._advance()) is None:
                pass
            if ending.status == "aborted":
                return self._trajectory(ending, checkpoint=self._checkpoint())
            reward = await grade(self._env, self._actions)
            answer = reward.answer and valid_text(reward.answer)
            graded = self._trajectory(ending, reward=reward.value, metrics=reward.metrics, answer=answer)
            return await self._stage.judge.mix(graded) if self._stage.judge else graded
        except Unavailable as outage:
            return self._trajectory(Ending("failed", str(outage)))
        finally:
            self._stage.policy.release(self.key)
            self._env._end_sessions()

    async def _advance(self) -> Ending | None:
        """Play one turn. None means that the episode goes on."""
        begun = self._begun()
        context = [*self._ids, *self._pending.ids] if self._pending else list(self._ids)
        room = self._room(len(context), len(begun))
        if room.tokens > 0 and self._should_abort and self._should_abort():
            return Ending("aborted")

        started = time.perf_counter()
        generation = await self._generate(context, room.tokens) if room.tokens > 0 else _NOTHING
        written = self._keep(generation, begun, room.tokens, time.perf_counter() - started)
        if written is None:
            return Ending("aborted")
        text, finish = written
        if finish == "step":
            return Ending("aborted", STEP)

        limit = "context" if len(generation.ids) < room.tokens else room.limit
        if finish == "length" and limit:
            if begun or generation.ids:
                self._act(text, finish)
            return Ending("truncated", limit)

        action = self._act(text, finish)
        started = time.perf_counter()
        observation = await self._env.astep(action)
        if observation is None:
            return Ending("completed")
        if action.last:
            return Ending("truncated", "turns")
        try:
            self._pending = self._stage.framing.observation(
                observation, self._segments, time.perf_counter() - started
            )
        except TooManyMessages:
            return Ending("truncated", "tokens")
        self._turn, self._thinking = observation.turn, opens_thought(self._pending.text)
        return None

    def _begun(self) -> list[int]:
        """The ids of a turn that was aborted part of the way through."""
        ids: list[int] = []
        for segment in reversed(self._segments):
            if self._pending or segment.origin == "env" or segment.finish not in MID_TURN:
                break
            ids[:0] = segment.ids
        return ids

    def _room(self, length: int, begun: int) -> Room:
        limits, trie = self._stage.limits, self._trie
        own = trie.depth if trie else self._turn.max_tokens
        # On a tie the first wins: a turn that has all the tokens it asked for was not cut short.
        rooms = (
            (own and own - begun, None),
            (limits.turn_tokens and limits.turn_tokens - begun, "tokens"),
            (limits.tokens and limits.tokens - (length - len(self._prompt)), "tokens"),
            (limits.context and limits.context - length, "context"),
            (self._stage.policy.room(length), "context"),
        )
        known = [Room(tokens, limit) for tokens, limit in rooms if tokens is not None]
        return min(known, key=lambda room: room.tokens, default=Room(_LAST_RESORT_TOKENS - begun, "tokens"))

    async def _generate(self, context: list[int], max_tokens: int) -> Generation:
        stage, seed = self._stage, derive_seed(self._seed, len(context))
        request = Request(
            context,
            max_tokens,
            stage.sampling,
            (*self._turn.stop, self._pause) if self._pause else self._turn.stop,
            self.key,
            seed,
            self._task.key,
            len(self._actions),
        )
        self._ranked = ()
        if (trie := self._trie) is None:
            return await stage.policy.generate(request)
        if self._turn.beam is None:
            return await choosing.sample(stage.policy, request, trie)
        best, beam = await choosing.rank(stage.policy, request, trie, self._turn.beam)
        self._ranked = tuple((stage.tokenizer.decode(path.ids), sum(path.logprobs)) for path in beam)
        return best

    @property
    def _trie(self) -> Trie | None:
        if (name := self._turn.choices) is not None and name not in self._stage.tries:
            raise InputError(f"a turn asks for the choices {name!r}, which `choices()` does not list")
        return None if name is None else self._stage.tries[name]

    def _keep(self, generation: Generation, begun: list[int], cap: int, seconds: float) -> Written | None:
        """Append the sampled ids up to the stop tag. Returns the turn's text, or None after an abort."""
        tokenizer = self._stage.tokenizer
        pause = None if self._trie else self._pause
        ids, written = cut(tokenizer, generation, begun, cap, self._turn.stop, pause)
        if ids:
            text, finish = written or ("", "abort")
            trim = 0 if finish in MID_TURN else max(0, len(tokenizer.decode(begun + ids)) - len(text))
            self._append_sampled(generation, ids, finish, trim, seconds)
        return written

    def _append_sampled(
        self, generation: Generation, ids: list[int], finish: Any, trim: int, seconds: float
    ) -> None:
        if pending := self._pending:
            self._pending = None
            self._append(pending, checksum(pending.ids, self._crc))
        count = len(ids)
        spans = (span for span in generation.weight_versions if span.start < min(span.end, count))
        segment = PolicySegment(
            ids=tuple(ids),
            logprobs=tuple(generation.logprobs[:count]),
            text=self._stage.tokenizer.decode(ids),
            finish=finish,
            stop=self._turn.stop,
            temperature=self._stage.sampling.effective_temperature,
            logprob_kind=generation.logprob_kind,
            crc=checksum(ids, self._crc),
            seconds=seconds,
            weight_versions=tuple(replace(span, end=min(span.end, count)) for span in spans),
            meta=generation.meta,
            per_token={name: values[:count] for name, values in generation.per_token.items()},
            trim=trim,
            choices=self._turn.choices,
            ranked=self._ranked,
        )
        self._append(segment, segment.crc)

    def _append(self, segment: Segment, crc: int) -> None:
        self._segments.append(segment)
        self._ids += segment.ids
        self._crc = crc

    def _act(self, text: str, finish: Finish) -> Action:
        last = len(self._actions) + 1 >= (self._stage.limits.turns or 0)
        action = Action(text, (), finish, self._thinking, last, tuple(text for text, _ in self._ranked))
        if self._stage.parse_calls:
            action = replace(action, calls=self._stage.parse_calls(action.reply))
        self._actions.append(action)
        return action

    async def _reset(self) -> None:
        observation = await self._env.areset(self._task, seed=self._seed)
        marker_ids(self._stage.tokenizer, self._env.markers(self._task))
        prompt = self._stage.framing.prompt(observation)
        self._prompt, self._crc, self._thinking, self._prompt_cut, self._messages = prompt
        self._ids, self._turn = list(self._prompt), observation.turn
        self._seed = self._seed if self._branch is None else self._branch

    async def _restore(self, saved: Trajectory, checkpoint: Checkpoint) -> None:
        if checkpoint.tokenizer != self._stage.tokenizer.fingerprint:
            raise InputError(f"the episode of task {self._task.label} was begun with another tokenizer")
        self._seed, self._actions = checkpoint.seed, list(checkpoint.actions)
        self._turn, self._thinking, self._pending = checkpoint.turn, checkpoint.thinking, checkpoint.pending
        self._prompt, self._prompt_cut, self._segments = saved.prompt, saved.prompt_cut, list(saved.segments)
        self._messages = saved.messages
        self._ids = saved.prompt_ids + saved.response_ids
        self._crc = checksum(self._ids)
        await self._env.arestore(self._task, _through_json(checkpoint.state))

    def _checkpoint(self) -> Checkpoint | None:
        if (state := self._env._full_snapshot()) is None:
            return None
        return Checkpoint(
            self._stage.tokenizer.fingerprint,
            self._seed,
            _through_json(state),
            tuple(self._actions),
            self._turn,
            self._thinking,
            self._pending,
        )

    def _trajectory(self, ending: Ending, **outcome: Any) -> Trajectory:
        return Trajectory(
            task_id=self._task.id,
            source=self._task.source,
            sample=self._sample,
            status=ending.status,
            reason=ending.reason,
            prompt=self._prompt,
            prompt_cut=self._prompt_cut,
            question=(question := question_of(self._task)) and valid_text(question),
            messages=self._messages,
            segments=tuple(self._segments),
            **outcome,
        )


def _through_json(state: Any) -> Any:
    """A private copy, just as another process would see it."""
    return msgspec.json.decode(msgspec.json.encode(state))
