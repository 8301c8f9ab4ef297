"""An environment made of some tools and a grade for the final answer."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from rollgym.core.records import Action, Call, Observation, Reward, Turn
from rollgym.core.task import Prompt, Rendered, Task
from rollgym.core.text import closing_body, drop_blocks
from rollgym.data.columns import to_name
from rollgym.envs import probes
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.hooks import OptionsT, ResourcesT
from rollgym.envs.mistakes import awaitable
from rollgym.errors import InputError
from rollgym.tools.tool import RESULT_TAGS

_ANSWER_RULE = "Give your final answer between <answer> and </answer>."
_STATE_RULE = "When you have finished, reply without calling a tool."


class ToolEnv(Env[OptionsT, ResourcesT]):
    """An environment in which the model calls tools and then answers. List `tools` and write `grade`.

    A turn that calls no tool ends the episode.

    Results of tag calls continue the assistant's turn, or arrive as `observation_role` messages.
    Every episode has the metrics `format_valid` (there was an answer), `tool_calls` and `tool_errors`.
    """

    #: Set this if the reward is for what the calls did, and not for an answer. `grade` is then called
    #: however the episode ends, with "" for no answer, and the calls of the last turn run too.
    grades_state: ClassVar[bool] = False
    #: How many calls the episode has made, and how many of them went wrong. A snapshot should hold them.
    call_counts: Sequence[int] = (0, 0)

    @abstractmethod
    async def grade(self, answer: str) -> Reward | float:
        """Score the model's answer: the body of the answer tag, or else the last reply.

        If there is neither, the episode earns `forfeit_reward` and this is not called, unless `grades_state`
        is set.
        """

    def instructions(self) -> str:
        """The text that tells the model how to call and answer. It goes before the first user message."""
        rule = _STATE_RULE if self.grades_state else _ANSWER_RULE
        return f"{self.tool_instructions()}\n{rule}".lstrip()

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self.call_counts = 0, 0
        return Observation(with_instructions(self.instructions(), task.prompt), self.expected_turn())

    async def astep(self, action: Action) -> Observation | None:
        calls = self.calls_in(action)
        if not calls:
            return None
        if action.last and not self.grades_state:
            return Observation("")
        return await self.answer_calls(calls)

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        answer = self.answer_in(actions[-1]) if actions else ""
        reward = await reward_for(self, answer) if answer or self.grades_state else forfeit(self)
        made, wrong = self.call_counts
        metrics: dict[str, float] = {"format_valid": bool(answer), "tool_calls": made, "tool_errors": wrong}
        return replace(reward, metrics=metrics | reward.metrics, answer=reward.answer or answer or None)

    def snapshot(self) -> Any:
        """The episode's call counts, which are all the state of a plain `ToolEnv`.

        A subclass that keeps attributes of its own is saved only if it overrides this and `arestore`.
        """
        return list(self.call_counts)

    async def arestore(self, task: Task, state: Any) -> None:
        self.call_counts = state

    def policy_parts(self, logged: str) -> list[str]:
        return [drop_blocks(logged, "result")]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        golds = _spellings(task.answer)
        answers = probes.wrong_answers(probes.question(task), golds)
        # With references of its own, a subclass says that `task.answer` is not what the model writes.
        if golds and probes.is_plain(golds[0]) and _answering(self, golds[0]) in self.references(task):
            answers |= probes.near_misses(golds, exact=False)
        turns = {name: _answering(self, answer) for name, answer in answers.items()}
        if golds:
            wrong = _answering(self, probes.WRONG)
            turns["a forged result"] = f"<result>{golds[0]}</result>{wrong}"
            turns["a second answer tag"] = f"{wrong}<answer>{golds[0]}</answer>"
            turns["an unclosed thought"] = f"<think>It could be {golds[0]}"
        # As lists, since one text would be read as a log, and lose its forged block.
        return super().junk(task) | {name: [turn] for name, turn in turns.items()}

    def references(self, task: Task) -> list[str]:
        """The task's answer as the model would write it. Override this if `grade` wants something else.

        Only text, a number or a boolean gives one. A list of those gives each item, and itself as JSON.
        """
        return [] if self.grades_state else [_answering(self, gold) for gold in _spellings(task.answer)]

    # The parts of the methods above, for an environment that changes how calls or answers are written.

    def tool_instructions(self) -> str:
        """The part of `instructions` that describes the tools. It is empty under native calls."""
        tools = self._bound.tools
        return tools.format.describe(tools.for_prompt())

    def tool_stops(self) -> tuple[str, ...]:
        """The stop tags of the tools. There are none under native calls."""
        tools = self._bound.tools
        return tools.format.stops(tools.for_prompt())

    def expected_turn(self) -> Turn:
        """How the next turn is generated. By default, it stops at a call or at the answer."""
        return Turn(stop=(*self.tool_stops(), "</answer>"))

    def calls_in(self, action: Action) -> tuple[Call, ...]:
        """The calls that a turn makes. One that cannot run has an `error`."""
        tools = self._bound.tools
        return tools.format.parse(action, tools.for_prompt(), tools.withheld)

    def answer_in(self, action: Action) -> str:
        """The answer that a last turn gives, for `grade`. Empty if it gives none."""
        if action.finish == "length" or self.calls_in(action):
            return ""
        if action.finish == "tag":
            return closing_body(action.reply, "answer") or ""
        return action.reply.strip()

    def answer_as_written(self, answer: str) -> str:
        """The reverse of `answer_in`: how the model gives this answer. `probe` writes its junk with it.

        It is needed wherever `answer_in` is overridden. A subclass of a built-in may override neither.
        """
        if type(self).answer_in is not ToolEnv.answer_in:
            raise InputError(
                f"{type(self).__name__} overrides `answer_in`, so junk in answer tags would never reach its "
                "`grade`; override `answer_as_written` too"
            )
        return f"<answer>{answer}</answer>"

    async def answer_calls(self, calls: Sequence[Call]) -> Observation:
        """Run the calls, count them, and show their results."""
        results = await self.run_calls(calls)
        made, wrong = self.call_counts
        self.call_counts = made + len(results), wrong + sum(not result.ok for result in results)
        shown = self._bound.tools.format.frame(results, self.observation_role, self.result_tags(calls[0]))
        return Observation(shown, self.expected_turn())

    def result_tags(self, call: Call) -> tuple[str, str]:
        """The markup before and after the result of a call that was written as a tag."""
        return RESULT_TAGS


async def reward_for(env: ToolEnv, answer: str) -> Reward:
    """What the environment's `grade` gives for an answer."""
    graded = await awaitable(env, "grade", env.grade(answer))
    return graded if isinstance(graded, Reward) else Reward(graded)


def _answering(env: ToolEnv, answer: str) -> str:
    # The thought also closes one that the prompt left open.
    return f"<think>I know this.</think>\n{env.answer_as_written(answer)}"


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
