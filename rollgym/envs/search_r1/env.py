"""The `search-r1` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollgym.core.records import Action, Defaults, Limits, Observation, Reward, Turn
from rollgym.core.tags import closing_body, drop_blocks
from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.envs.search_r1 import probes, prompt, reward, rows
from rollgym.errors import InputError, ToolError
from rollgym.tools.search.retriever import Retriever, open_retriever

_STOP = ("</search>", "</answer>")
_Share = Annotated[float, Meta(ge=0, lt=1)]


class SearchOptions(Struct, frozen=True):
    retriever: str | None = None
    top_k: Annotated[int, Meta(ge=1)] = 3
    examples: Annotated[int, Meta(ge=0, le=len(prompt.EXAMPLES))] = 0
    preset: Literal["paper"] | None = None
    format_reward: _Share = 0.0
    retrieval_reward: _Share = 0.0
    answer_reward: _Share = 0.0
    retriever_concurrency: Annotated[int, Meta(ge=1)] = 256
    retriever_rate: Annotated[float, Meta(gt=0)] | None = None
    retriever_patience: Annotated[float, Meta(ge=0)] = 20.0

    def __post_init__(self) -> None:
        best_wrong = max(self.format_reward + self.retrieval_reward, self.answer_reward)
        if best_wrong >= 1 - self.format_reward:
            raise ValueError(
                f"with this shaping a wrong answer can earn {best_wrong:g} "
                f"and a right one only {1 - self.format_reward:g}"
            )


class SearchR1(Env):
    """The model thinks, searches and answers in tags, all inside one assistant turn."""

    Options = SearchOptions

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        return rows.task_from_row(row, index)

    @classmethod
    def defaults(cls, options: SearchOptions) -> Defaults:
        if options.preset == "paper":
            return Defaults(Limits(turns=5, observation_tokens=500), temperature=0.0)
        return Defaults()

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: SearchOptions) -> AsyncIterator[Retriever | None]:
        if options.retriever not in (None, "none"):
            retriever = await open_retriever(
                options.retriever,
                concurrency=options.retriever_concurrency,
                patience=options.retriever_patience,
                rate=options.retriever_rate,
            )
            async with aclosing(retriever):
                yield retriever
        elif options.retrieval_reward:
            raise InputError("retrieval_reward needs a retriever; set the option `retriever`")
        elif options.retriever is None:
            raise InputError(
                "search-r1 needs a retriever: --set retriever= a corpus file, an index folder or a "
                "/retrieve URL. With retriever=none, searches find nothing."
            )
        else:
            yield None

    @classmethod
    def scoring_options(cls, options: SearchOptions) -> SearchOptions:
        return replace(options, retriever=options.retriever or "none")

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        await self.arestore(task, [])
        bare = isinstance(task.prompt, str)
        content = prompt.ask(str(task.prompt), self.options.examples) if bare else task.prompt
        return Observation(content, self._turn)

    async def astep(self, action: Action) -> Observation | None:
        if closing_body(action.text, "answer") is not None:
            return None
        query = closing_body(action.text, "search")
        if not query or action.last:
            self._found.append(False)
            return Observation(prompt.REMINDER, self._turn)
        try:
            passages = await self._search(query)
        except ToolError as error:
            self._found.append(False)
            return Observation(prompt.information([], error=str(error)), self._turn)
        self._found.append(any(reward.mentions(passage, self._golds) for passage in passages))
        return Observation(prompt.information(passages), self._turn)

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        answer = closing_body(actions[-1].text, "answer") if actions else None
        right = any(reward.exact_match(answer or "", gold) for gold in self._golds)
        valid = reward.format_valid(actions)
        # Passages count only if the episode went on, since otherwise they were never shown.
        found = any(self._found[: len(actions) - 1])
        searches = sum(bool(closing_body(action.text, "search")) for action in actions)
        metrics: dict[str, float] = {
            "exact_match": right,
            "f1": max(reward.f1(answer or "", gold) for gold in self._golds),
            "format_valid": valid,
            "searches": searches,
            "invalid_actions": len(actions) - searches - (answer is not None),
        }
        if self.resources:
            metrics["gold_retrieved"] = found
        normalised = " ".join(reward.words(answer or "")) or answer or None
        return Reward(self._shape(bool(answer), right, valid, found), metrics, normalised)

    def snapshot(self) -> list[bool]:
        return list(self._found)

    async def arestore(self, task: Task, state: list[bool]) -> None:
        try:
            self._golds = rows.gold_answers(task.answer)
        except InputError as error:
            raise InputError(f"task {task.label}: {error}") from None
        self._found = list(state)

    def policy_parts(self, logged: str) -> list[str]:
        return prompt.ANY_REMINDER.split(drop_blocks(logged, "information"))

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        # As lists, since one text would be read as a log, and lose its forged block.
        return super().junk(task) | {name: [turn] for name, turn in probes.junk(task).items()}

    def references(self, task: Task) -> list[str]:
        return [probes.answering(task, gold) for gold in rows.gold_answers(task.answer)]

    @property
    def _turn(self) -> Turn:
        return Turn(_STOP, 500 if self.options.preset == "paper" else None)

    async def _search(self, query: str) -> list[str]:
        retriever: Retriever | None = self.resources
        return (
            await retriever.search(query, self.options.top_k, self.limits.tool_seconds) if retriever else []
        )

    def _shape(self, answered: bool, right: bool, valid: bool, found: bool) -> float:
        options: SearchOptions = self.options
        if right:
            return 1.0 if valid else 1.0 - options.format_reward
        if valid:
            return max(options.format_reward + found * options.retrieval_reward, options.answer_reward)
        return answered * options.answer_reward
