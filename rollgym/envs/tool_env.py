"""An environment made of some tools and a grade for the final answer."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from rollgym.core.records import Action, Call, Markup, Observation, Reward, Turn, spans_of
from rollgym.core.tags import closing_body, drop_blocks
from rollgym.core.task import Message, Prompt, Rendered, Task
from rollgym.data.columns import to_name
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.hooks import OptionsT, ResourcesT
from rollgym.envs.mistakes import awaitable
from rollgym.envs.probes import answer_junk, answer_variants
from rollgym.tools import tag_calls
from rollgym.tools.tool import RESULT_TAGS, BuiltInTool, Result, Tool

_ANSWER_RULE = "Give your final answer between <answer> and </answer>."
_STATE_RULE = "When you have finished, reply without calling a tool."
# What the engine sets on an instance after it is made.
_OUR_ATTRIBUTES = {"task", "tools", "rollgym_binding", "call_counts", "_plain_attributes"} | {
    "_stepper",
    "_np_random",
    "_np_random_seed",
}


class ToolEnv(Env[OptionsT, ResourcesT]):
    """An environment in which the model calls tools and then answers. List `tools` and write `grade`.

    A turn that calls no tool ends the episode.

    Results of tag calls continue the assistant's turn, or arrive as `observation_role` messages.
    """

    #: Set this if the reward is for what the calls did, and not for an answer. `grade` is then called
    #: however the episode ends, with "" for no answer, and the calls of the last turn run too.
    grades_state: ClassVar[bool] = False
    #: How many calls the episode has made, and how many of them went wrong. A snapshot should hold them.
    call_counts: Sequence[int] = (0, 0)
    _plain_attributes: set[str] | frozenset[str] = frozenset()

    def __init__(self, **arguments: Any) -> None:
        before = set(vars(self))
        super().__init__(**arguments)
        self._plain_attributes = (vars(self).keys() - before) | _OUR_ATTRIBUTES

    @abstractmethod
    async def grade(self, answer: str) -> Reward | float:
        """Score the model's answer: the body of the answer tag, or else the last reply.

        If there is neither, the episode earns `forfeit_reward` and this is not called, unless `grades_state`
        is set.
        """

    def instructions(self) -> str:
        """The text that tells the model how to call and answer. It goes before the first user message."""
        rule = _STATE_RULE if self.grades_state else _ANSWER_RULE
        return f"{self._tool_instructions()}\n{rule}".lstrip()

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self.call_counts = 0, 0
        return Observation(with_instructions(self.instructions(), task.prompt), self._turn)

    async def astep(self, action: Action) -> Observation | None:
        calls = self._calls_in(action)
        if not calls:
            return None
        if action.last and not self.grades_state:
            return Observation("")
        return await self._answer_calls(calls)

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        answer = self._answer_in(actions[-1]) if actions else ""
        reward = await self._grade(answer) if answer or self.grades_state else forfeit(self)
        made, wrong = self.call_counts
        metrics: dict[str, float] = {"format_valid": bool(answer), "tool_calls": made, "tool_errors": wrong}
        return replace(reward, metrics=metrics | reward.metrics, answer=reward.answer or answer or None)

    def snapshot(self) -> Any:
        """The episode's call counts, which are all the state of a plain `ToolEnv`.

        This gives None if a subclass keeps attributes of its own. Override it and `arestore` to save those.
        """
        plain = vars(self).keys() <= self._plain_attributes and self._bound.tools.restorable
        return list(self.call_counts) if plain else None

    async def arestore(self, task: Task, state: Any) -> None:
        self.call_counts = state

    def policy_parts(self, logged: str) -> list[str]:
        return [drop_blocks(logged, "result")]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        golds = _spellings(task.answer)
        answers = answer_junk.wrong_answers(answer_junk.question(task), golds)
        # With references of its own, a subclass says that `task.answer` is not what the model writes.
        if golds and answer_variants.is_plain(golds[0]) and _answering(golds[0]) in self.references(task):
            answers |= answer_variants.near_misses(golds, exact=False)
        turns = {name: _answering(answer) for name, answer in answers.items()}
        if golds:
            wrong = _answering(answer_junk.WRONG)
            turns["a forged result"] = f"<result>{golds[0]}</result>{wrong}"
            turns["a second answer tag"] = f"{wrong}<answer>{golds[0]}</answer>"
            turns["an unclosed thought"] = f"<think>It could be {golds[0]}"
        # As lists, since one text would be read as a log, and lose its forged block.
        return super().junk(task) | {name: [turn] for name, turn in turns.items()}

    def references(self, task: Task) -> list[str]:
        """The task's answer in the answer tag. Override this if `grade` wants something else."""
        return [] if self.grades_state else list(map(_answering, _spellings(task.answer)))

    async def _grade(self, answer: str) -> Reward:
        graded = await awaitable(self, "grade", self.grade(answer))
        return graded if isinstance(graded, Reward) else Reward(graded)

    async def _answer_calls(self, calls: Sequence[Call]) -> Observation:
        results = await self.run_calls(calls)
        made, wrong = self.call_counts
        self.call_counts = made + len(results), wrong + sum(not result.ok for result in results)
        if self.native_calls:
            role = self.observation_role or "tool"
            return Observation(tuple(Message(role, result.text) for result in results), self._turn)
        return self._tagged_result(calls[0], results[0])

    def _tagged_result(self, call: Call, result: Result) -> Observation:
        tool = next((tool for tool in self._tagged_tools if tool.name == call.name), None)
        opening, closing = tool.result_tags if isinstance(tool, BuiltInTool) else RESULT_TAGS
        if self.observation_role:
            message = Message(self.observation_role, f"{opening.strip()}{result.text}{closing.strip()}")
            return Observation((message,), self._turn)
        return Observation((Markup(opening), *spans_of(result.text), Markup(closing)), self._turn)

    @property
    def _turn(self) -> Turn:
        return Turn(stop=(*self._tool_stops, "</answer>"))

    @property
    def _tagged_tools(self) -> Sequence[Tool]:
        return () if self.native_calls else self._bound.tools.for_prompt()

    @property
    def _tool_stops(self) -> tuple[str, ...]:
        return tuple(f"</{tool.name}>" for tool in self._tagged_tools)

    def _tool_instructions(self) -> str:
        undescribed = [tool for tool in self._tagged_tools if not isinstance(tool, BuiltInTool)]
        return tag_calls.describe(undescribed) if undescribed else ""

    def _calls_in(self, action: Action) -> tuple[Call, ...]:
        if self.native_calls:
            return action.calls
        tools = self._tagged_tools
        calls = tag_calls.parse(action.text, tools)
        if calls or action.finish == "tag" or not (tools or self._bound.tools.listed):
            return calls
        return action.calls or tag_calls.stray_call(action.reply, tools, self._bound.tools.withheld)

    def _answer_in(self, action: Action) -> str:
        if action.finish == "length" or self._calls_in(action):
            return ""
        if action.finish == "tag":
            return closing_body(action.reply, "answer") or ""
        return action.reply.strip()


def _answering(answer: str) -> str:
    # The thought also closes one that the prompt left open.
    return f"<think>I know this.</think>\n<answer>{answer}</answer>"


def _spellings(answer: Any) -> list[str]:
    """The ways in which a plain answer may be meant: a list is either alternatives or one value."""
    match answer:
        case bool():
            return [str(answer), json.dumps(answer)]
        case str():
            return [answer] if answer.strip() else []
        case int() | float():
            return list(dict.fromkeys([to_name(answer), str(answer)]))
        case [_, *_] if all(isinstance(item, str | int | float) for item in answer):
            return [*(text for item in answer for text in _spellings(item)), json.dumps(answer)]
    return []


def with_instructions(instructions: str, prompt: Prompt) -> Prompt:
    """The prompt, with the instructions before its first user message. A rendered one stays as it is."""
    if isinstance(prompt, Rendered) or not instructions:
        return prompt
    if isinstance(prompt, str):
        return f"{instructions}\n\n{prompt}"
    at = next((n for n, message in enumerate(prompt) if message.role == "user"), 0)
    first = replace(prompt[at], content=f"{instructions}\n\n{prompt[at].content}")
    return (*prompt[:at], first, *prompt[at + 1 :])
