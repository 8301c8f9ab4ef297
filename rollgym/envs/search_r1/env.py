"""The `search-r1` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollgym.core.records import Action, Call, Observation, Reward, Turn
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Message, Task
from rollgym.core.text import closing_body, drop_blocks
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.search_r1 import matching, probes, prompt, reward, rows
from rollgym.envs.search_r1.prompt import Tags, search_call, tags_for
from rollgym.envs.search_r1.reward import format_valid, without_quoted_answers
from rollgym.envs.search_r1.signs import signs_asked_for
from rollgym.envs.tool_env import ToolEnv, reward_for, with_instructions
from rollgym.errors import InputError, ToolError
from rollgym.retrieval.retriever import Retriever, open_retriever
from rollgym.tools.search import DESCRIPTION, list_passages
from rollgym.tools.tool import BuiltInTool, Tool

_Share = Annotated[float, Meta(ge=0, lt=1)]


class SearchOptions(Struct, frozen=True):
    """The options of the `search-r1` environment."""

    #: A corpus file, an index folder or a `/retrieve` URL. With `none`, searches find nothing.
    retriever: str | None = None
    #: How many passages a search shows.
    top_k: Annotated[int, Meta(ge=1)] = 3
    #: How many model-written worked examples, up to 3, go before a question that has no `prompt`. Small
    #: models need them.
    examples: Annotated[int, Meta(ge=0, le=len(prompt.EXAMPLES))] = 0
    #: `paper` gives the settings and the reward of Search-R1's evaluation script.
    preset: Literal["paper"] | None = None
    #: What a wrong answer earns in a valid format, and what a right one loses in an invalid format.
    format_reward: _Share = 0.0
    #: What a wrong answer in a valid format earns besides, if a retrieved passage held a gold answer.
    retrieval_reward: _Share = 0.0
    #: The least that a wrong answer earns, unless it is empty.
    answer_reward: _Share = 0.0
    #: How many requests to a URL each process may have in flight.
    retriever_concurrency: Annotated[int, Meta(ge=1)] = 256
    #: How many requests a second each process may send to a URL. By default there is no limit.
    retriever_rate: Annotated[float, Meta(gt=0)] | None = None
    #: For how many seconds a URL is retried before the episode fails.
    retriever_patience: Annotated[float, Meta(ge=0)] = 20.0
    #: Where the encoder of a dense index folder runs: by default on CUDA, MPS or else the CPU. If you set it,
    #: the vectors stay on the CPU. A trainer needs it for such a folder.
    retriever_device: str | None = None

    def __post_init__(self) -> None:
        best_wrong = max(self.format_reward + self.retrieval_reward, self.answer_reward)
        if best_wrong >= 1 - self.format_reward:
            raise ValueError(
                f"with this shaping a wrong answer can earn {best_wrong:g} "
                f"and a right one only {1 - self.format_reward:g}"
            )


class SearchR1(ToolEnv[SearchOptions, Retriever | None]):
    """The `search-r1` environment: the model thinks, searches and answers.

    A subclass may list further `tools`, and override `instructions` or `grade`.
    """

    _tags: Tags = Tags()
    _golds: list[str]
    _found: list[bool]

    @classmethod
    def tools_for(cls, options: SearchOptions) -> Sequence[Tool]:
        search = BuiltInTool(cls._search, "search", DESCRIPTION)
        return (search, *cls.tools)

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        return rows.task_from_row(row, index, cls)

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
                device=options.retriever_device,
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

    def depends_on(self) -> Mapping[str, Any]:
        others = {name: file for name, file in super().depends_on().items() if name != "retriever"}
        return others | {"corpus": self.resources.identity if self.resources else None}

    def instructions(self) -> str:
        """The text before the question, which says how to search and answer if the row's prompt does not."""
        rules = prompt.NATIVE_INSTRUCTIONS if self.native_calls else prompt.INSTRUCTIONS
        bare = isinstance(self.task.prompt, str)
        return "\n".join(filter(None, (rules if bare else "", self.tool_instructions())))

    async def grade(self, answer: str) -> Reward:
        """1 for a right answer, and else 0. The options that shape the reward apply on top of this."""
        if self.options.preset == "paper":
            return Reward(any(reward.exact_match(answer, gold) for gold in self._golds))
        accepted = rows.with_options(self._golds, self.task.extra.get("choices"))
        asked = reward.bare_question(self.task)
        return Reward(any(matching.matches(answer, gold, signs_asked_for(asked, gold)) for gold in accepted))

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self.task = task
        await self.arestore(task, [])
        if not isinstance(task.prompt, str):
            return Observation(with_instructions(self.instructions(), task.prompt), self.expected_turn())
        asked = prompt.ask(task.prompt, self.options.examples, self.instructions(), native=self.native_calls)
        return Observation(asked, self.expected_turn())

    async def astep(self, action: Action) -> Observation | None:
        if self._tagged_answer(action) is not None:
            return None
        self._found.append(False)
        calls = self.calls_in(action)
        if calls and not action.last:
            return await self.answer_calls(calls)
        if self.native_calls:
            return Observation((Message("user", prompt.NATIVE_REMINDER),), self.expected_turn())
        return Observation(self._tags.applied_to(prompt.REMINDER), self.expected_turn())

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        answer = self._tagged_answer(actions[-1]) if actions else None
        graded = await reward_for(self, answer) if answer else forfeit(self)
        turns = actions if self.answers_in_thought() else list(map(without_quoted_answers, actions))
        valid = format_valid(turns, [self._tags.call, *self._other_tools], self._tags.result)
        # Passages count only if the episode went on, since otherwise they were never shown.
        found = any(self._found[: len(actions) - 1])
        calls = [self.calls_in(action) for action in (actions if answer is None else actions[:-1])]
        metrics: dict[str, float] = {
            "exact_match": any(reward.exact_match(answer or "", gold) for gold in self._golds),
            "f1": max(reward.f1(answer or "", gold) for gold in self._golds),
            "format_valid": valid,
            "searches": sum(call.name == "search" for turn in calls for call in turn),
            "invalid_actions": calls.count(()),
        }
        if self.resources:
            metrics["gold_retrieved"] = found
        normalised = self._normalised(answer) if answer else None
        value = self._shape(graded.value, bool(answer), valid, found)
        return Reward(value, metrics | graded.metrics, graded.answer or normalised, graded.notes)

    def answers_in_thought(self) -> bool:
        return self.options.preset == "paper"

    def snapshot(self) -> list[bool]:
        return list(self._found)

    async def arestore(self, task: Task, state: list[bool]) -> None:
        try:
            self._golds = rows.gold_answers(task.answer)
            self._tags = tags_for(task, native_calls=self.native_calls, other_tools=self._other_tools)
        except InputError as error:
            raise InputError(f"task {task.label}: {error}") from None
        # For each turn, whether its passages held a gold answer.
        self._found = list(state)

    def policy_parts(self, logged: str) -> list[str]:
        if type(self).tools:
            logged = drop_blocks(logged, "result")
        if self._tags != Tags():
            logged = drop_blocks(prompt.ROLE_HEADERS.sub("", logged), self._tags.result)
            logged = logged.replace(self._tags.applied_to(prompt.REMINDER), prompt.REMINDER)
        return prompt.ANY_REMINDER.split(drop_blocks(logged, "information"))

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        # As lists, since one text would be read as a log, and lose its forged block.
        return Env.junk(self, task) | {name: [turn] for name, turn in probes.junk(task).items()}

    def references(self, task: Task) -> list[str]:
        return [probes.answering(task, gold) for gold in rows.gold_answers(task.answer)]

    def respellings(self, task: Task) -> dict[str, str]:
        return probes.respellings(task)

    def expected_turn(self) -> Turn:
        stops = (f"</{self._tags.call}>" if stop == "</search>" else stop for stop in self.tool_stops())
        return Turn((*stops, "</answer>"), 500 if self.options.preset == "paper" else None)

    def _tagged_answer(self, action: Action) -> str | None:
        """A model that was only asked to write think tags often forgets to close them."""
        reasons = action.markers is not None and action.markers.own and not self.answers_in_thought()
        return closing_body(action.reply if reasons else action.text, "answer")

    @property
    def _other_tools(self) -> tuple[str, ...]:
        return tuple(stop.strip("</>") for stop in self.tool_stops() if stop != "</search>")

    def _normalised(self, answer: str) -> str:
        """For votes, by the same rule as the reward."""
        if self.options.preset == "paper":
            return " ".join(reward.words(answer)) or answer
        return matching.canonical(answer)

    def result_tags(self, call: Call) -> tuple[str, str]:
        if call.name != "search":
            return super().result_tags(call)
        opening, closing = map(self._tags.applied_to, prompt.INFORMATION_TAGS)
        return opening, closing

    def calls_in(self, action: Action) -> tuple[Call, ...]:
        if self.native_calls:
            return action.calls
        tag = self._tags.call
        if action.text.endswith(f"</{tag}>"):
            # As in Search-R1, an empty search is no call, and gets the reminder.
            if not (body := closing_body(action.text, tag)):
                return ()
            if tag != "search":
                return (search_call(body),)
        # A native call gets Search-R1's own reminder, and counts among the invalid actions.
        return super().calls_in(action) if action.finish == "tag" else ()

    async def _search(self, query: str) -> str:
        if not query.strip():
            raise ToolError("the query is empty")
        if self.resources is None:
            return ""
        passages = await self.resources.search(query.strip(), self.options.top_k, self.limits.tool_seconds)
        if self._found and any(reward.mentions(passage, self._golds) for passage in passages):
            self._found[-1] = True
        return list_passages(passages)

    def _shape(self, score: float, answered: bool, valid: bool, found: bool) -> float:
        """`score` places the reward between those of a wrong and a right answer in this format."""
        options = self.options
        if valid:
            right = 1.0
            wrong = max(options.format_reward + found * options.retrieval_reward, options.answer_reward)
        else:
            right = 1.0 - options.format_reward
            wrong = answered * options.answer_reward
        return score * right + (1 - score) * wrong
