"""The `recsys` environment."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollgym.core.choices import Choices, DistinctGroup, GroupDraw
from rollgym.core.records import Action, Call, Markup, Observation, Reward, Turn, with_think_tags
from rollgym.core.settings import Defaults, Limits, Overlong
from rollgym.core.task import Message, Prompt, Rendered, Task
from rollgym.core.text import drop_blocks
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.recsys import reward, rows, titles
from rollgym.envs.recsys.case import RecCase, case_of, junk_responses
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.catalog_files import read_titles
from rollgym.envs.recsys.reward import (
    ONEREC_NAMES,
    OWN_NAMES,
    RANK_AWARE,
    Preset,
    rank_aware_reward,
    ranking_metrics,
)
from rollgym.envs.recsys.rows import Split
from rollgym.envs.recsys.titles import Titles
from rollgym.envs.tool_env import ToolEnv, reward_for
from rollgym.errors import InputError
from rollgym.tools.tool import BuiltInTool, Tool

log = logging.getLogger(__name__)
_ITEMS = "items"
_Count = Annotated[int, Meta(ge=1)]


class RecOptions(Struct, frozen=True):
    """The options of the `recsys` environment."""

    #: The file that lists the items and their semantic IDs (SIDs).
    catalog: str | None = None
    #: A file of `{item: {title}}`, or of rows with both. The thought may then use `<lookup>SID</lookup>` and
    #: `<search>words</search>`.
    titles: str | None = None
    #: A task file whose histories give the items' popularity, in place of the catalogue's counts. A
    #: sequence's last two items are not counted.
    popularity: str | None = None
    #: Which of a sequence's items to predict: `test` the last, `validation` the one before it, and `train`
    #: each earlier one.
    split: Split = "test"
    #: How many of a user's latest items to show, for a row without a prompt.
    history: _Count = 20
    #: The prompt of a row that has none. The user's items replace `{history}`.
    template: str = "A user chose these items, oldest first:\n{history}\nWhich item will they choose next?"
    #: Whether SIDs stand between `<|sid_begin|>` and `<|sid_end|>`, or `<|item_begin|>` and `<|item_end|>`.
    #: By default they stand as in the row.
    markers: bool | None = None
    #: Whether the model thinks before it answers.
    think: bool = True
    #: The most tokens in a turn of thought. A thought that uses them up is closed for the model.
    think_tokens: _Count | None = None
    #: `think` or `no_think`, which adds `/think` or `/no_think` to each user message.
    switch: Literal["think", "no_think"] | None = None
    #: End the prompt with an empty thought and the begin marker.
    force_prefix: bool = False
    #: The default for the setting of this name, which limits a prompt's tokens.
    max_prompt_tokens: _Count | None = None
    #: The default for the setting of this name, which filters or cuts a longer prompt.
    overlong: Overlong | None = None
    #: Sample only SIDs that are in the catalogue.
    constrained: bool = False
    #: Rank this many items after one thought, by beam search. It is for evaluation, and trainers refuse it.
    beam: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    #: `openonerec` trains on `pass_at_1`, and makes that and `hit_reward` 0 without both think tags.
    #: `openonerec-135` trains on `partial_hit_reward`, with the levels earning 1, 3 and 5.
    preset: Preset | None = None
    #: The metric to train on. By default it is the preset's, or else `prefix_credit`.
    reward: str | None = None
    #: Make a task's episodes a group of this size, in which all share one thought and each ends in a
    #: different item.
    group: Annotated[int, Meta(ge=2, le=100_000)] | None = None
    #: How a group's items are drawn. `beam` takes the best by the model's own log-probs, so temperature,
    #: top-p and top-k apply only to the thought. `sample` draws without replacement from the constrained,
    #: tempered distribution, by stochastic beam search. It refuses top-p and top-k, and is the beam at
    #: temperature 0.
    group_draw: GroupDraw = "beam"

    def __post_init__(self) -> None:
        for name in ("titles", "popularity", "constrained", "beam", "group"):
            if getattr(self, name) and not self.catalog:
                raise ValueError(f"`{name}` needs the option `catalog`")
        if self.group and self.beam:
            raise ValueError("`beam` gives one episode for a ranking, and `group` one for each item; set one")
        if not self.group and (self.group_draw != "beam" or self.reward == RANK_AWARE):
            raise ValueError(f"`group_draw` and reward={RANK_AWARE} need the option `group`")
        if self.group and "@" in (self.reward or ""):
            raise ValueError(f"a group's members all have the same {self.reward}; use reward={RANK_AWARE}")
        if "{history}" not in self.template:
            raise ValueError("`template` must hold {history}")
        if not self.thinks:
            if self.titles or self.switch == "think" or self.think_tokens:
                raise ValueError(
                    "`titles`, `think_tokens` and switch=think need a thought, which is turned off"
                )
            if self.preset == "openonerec" and self.reward in (None, "pass_at_1", "hit_reward"):
                raise ValueError("the preset openonerec gives 0 to every response without a thought")
        known = (*OWN_NAMES, RANK_AWARE, *ONEREC_NAMES)
        ranking = self.beam and "@" in (self.reward or "")
        if self.reward and not (self.reward in known or re.fullmatch(r"level_\d+", self.reward) or ranking):
            raise ValueError(f"`reward` is a metric: {', '.join(known)} or level_N, not {self.reward!r}")

    @property
    def thinks(self) -> bool:
        return self.think and not self.force_prefix


class Items(NamedTuple):
    catalog: Catalog | None = None
    titles: Titles | None = None


class RecSys(ToolEnv[RecOptions, Items]):
    """The `recsys` environment: the model may think, and is then given the start of a SID to finish.

    It can call tools while it thinks. A subclass may list further `tools`, and override `instructions`
    or `grade`.
    """

    _thought_turns: int
    _answering: bool
    _case: RecCase
    _metric_reward: float

    @classmethod
    def tools_for(cls, options: RecOptions) -> Sequence[Tool]:
        if cls.tools and not options.thinks:
            raise InputError(f"{cls.__name__}'s tools are called in the thought, which is turned off")
        if not options.titles:
            return cls.tools
        lookup = BuiltInTool(cls._lookup, "lookup", titles.LOOKUP)
        search = BuiltInTool(cls._search, "search", titles.SEARCH)
        return (lookup, search, *cls.tools)

    @classmethod
    def split_row(cls, row: Mapping[str, Any], options: RecOptions) -> Iterable[Mapping[str, Any]]:
        return rows.split_row(row, options.split)

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        return rows.task_from_row(row, index)

    @classmethod
    def defaults(cls, options: RecOptions) -> Defaults:
        return Defaults(Limits(prompt_tokens=options.max_prompt_tokens, overlong=options.overlong))

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: RecOptions) -> AsyncIterator[Items]:
        yield await asyncio.to_thread(_load, options)

    @classmethod
    def scoring_options(cls, options: RecOptions) -> RecOptions:
        if "@" in (options.reward or "") or options.reward == RANK_AWARE:
            raise InputError(f"a written response has no beam, so `reward` cannot be {options.reward!r}")
        return replace(options, constrained=False, beam=None, group=None, group_draw="beam")

    @classmethod
    def distinct_group(cls, options: RecOptions) -> DistinctGroup | None:
        return DistinctGroup(options.group, options.group_draw) if options.group else None

    def choices(self) -> Mapping[str, Choices]:
        if self._limited and self.native_calls:
            raise InputError(
                "`constrained`, `beam` and `group` put the SID right after the thought, which is where a "
                "native call would stand; use calls=tags"
            )
        return {_ITEMS: self._catalog.choices} if self._catalog and self._limited else {}

    def markers(self, task: Task | None) -> Sequence[str]:
        if task is None:
            return self._catalog.choices.markers if self._catalog else ()
        case = self._case
        return [*case.sid_format.tokens(case.targets[0]), *filter(None, [case.delimiters.begin])]

    def instructions(self) -> str:
        """The text that describes the tools. It goes before the first user message."""
        own = titles.INSTRUCTIONS if self.options.titles and not self.native_calls else ""
        return "\n".join(filter(None, (own, self.tool_instructions())))

    async def grade(self, answer: str) -> Reward:
        """Score the text after the thought. By default, this is the metric that `reward` names."""
        return Reward(self._metric_reward)

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self.task = task
        await self.arestore(task, {"thought_turns": 0, "answering": not self.options.thinks})
        if self.options.thinks:
            return Observation(self._prompt(task), self.expected_turn())
        empty_thought = "<think>\n</think>" * self.options.force_prefix
        return Observation(self._prompt(task), self._sid_turn, empty_thought + self._case.delimiters.begin)

    async def astep(self, action: Action) -> Observation | None:
        if self._answering:
            return None
        calls = self.calls_in(action)
        if action.finish == "eos" and not (calls or self._limited):
            return None
        self._thought_turns += 1
        if calls:
            return await self.answer_calls(calls)
        self._answering = True
        closing = "" if "</think>" in with_think_tags(action) else "</think>"
        return Observation((Markup(f"{closing}\n{self._case.delimiters.begin}"),), self._sid_turn)

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        options, case, catalog = self.options, self._case, self._catalog
        opened = "<think>" if actions and actions[0].thinking else ""
        # Apart, so that a thought cut off inside a SID is not completed by the next turn.
        whole = opened + "\n".join(map(with_think_tags, actions))
        reply = "\n".join(map(with_think_tags, actions[self._thought_turns :]))
        # Without the hand-over to the SID, a thought begun in an earlier turn is still open.
        if not (self._answering or Action(whole).reply):
            reply = ""
        reply = Action(reply).reply
        metrics = reward.own_metrics(whole, reply, case, catalog)
        metrics |= reward.onerec_metrics(whole, reply, case, options.preset)
        metrics |= self._ranking_metrics(actions, reply)
        name = options.reward or reward.REWARDS[options.preset]
        if name not in metrics:
            raise InputError(f"`reward` is {name!r}, but the metrics are {', '.join(metrics)}")
        first = case.sid_format.pattern.search(reply)
        self._metric_reward = metrics[name]
        if reply:
            graded = await reward_for(self, reply)
        else:
            # A preset may pay for what the thought holds. A group that shares its thought is cut as one.
            is_settled = metrics[name] or (options.group and self.forfeit_reward is None)
            graded = Reward(metrics[name]) if is_settled else forfeit(self)
        answer = graded.answer or (first[0] if first else None)
        # A row of item ids has no answer, so the report would have no gold to show.
        gold = {} if self.task.answer else {"gold": "\n".join(map(case.sid_format.write, case.targets))}
        return replace(graded, metrics=metrics | graded.metrics, answer=answer, notes=gold | graded.notes)

    def snapshot(self) -> dict[str, Any]:
        return {"thought_turns": self._thought_turns, "answering": self._answering}

    async def arestore(self, task: Task, state: dict[str, Any]) -> None:
        self._case = self._case_of(task)
        self._thought_turns, self._answering = state["thought_turns"], state["answering"]

    def policy_parts(self, logged: str) -> list[str]:
        return [drop_blocks(logged, "result") if self.tool_stops() else logged]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        prompt = Observation(task.prompt).text
        return Env.junk(self, task) | junk_responses(self._case_of(task), prompt, self._catalog)

    def references(self, task: Task) -> list[str]:
        case = self._case_of(task)
        return [f"<think>The history points this way.</think>{case.sid_format.write(case.targets[0])}"]

    def _ranking_metrics(self, actions: Sequence[Action], reply: str) -> dict[str, float]:
        """Those of a beam, or of the list that the episode's group drew."""
        case, width = self._case, self.options.beam or self.options.group
        if not (width and self._catalog):
            return {}
        ranked = [sid for action in actions for text in action.ranked for sid in case.sid_format.find(text)]
        ks = sorted({k for k in (1, 10, width) if k <= width})
        metrics = ranking_metrics(ranked, case, self._catalog, ks)
        if self.options.group:
            own = next(iter(case.sid_format.find(reply)), None)
            metrics[RANK_AWARE] = rank_aware_reward(own, ranked, case.targets)
        return metrics

    def _case_of(self, task: Task) -> RecCase:
        return case_of(task, self._catalog, self.options.markers, whole_answer=bool(self.options.preset))

    def _prompt(self, task: Task) -> Prompt:
        options, case, prompt = self.options, self._case, task.prompt
        if isinstance(prompt, Rendered):
            if options.switch or options.titles:
                raise InputError("`switch` and `titles` add to the prompt, so it cannot be rendered already")
            return prompt
        if isinstance(prompt, str):
            # Only the rows' bare histories are worded. Any other text is a prompt of the user's own.
            if "history_items" in task.extra:
                recent = map(case.sid_format.write, case.history[-options.history :])
                listing = "".join(map(case.delimiters.around, recent))
                prompt = options.template.replace("{history}", listing)
            prompt = (Message("user", prompt),)
        first = next((message for message in prompt if message.role == "user"), None)
        before = f"{instructions}\n\n" if (instructions := self.instructions()) else ""
        after = f"/{options.switch}" if options.switch else ""
        return tuple(
            replace(m, content=f"{before if m is first else ''}{m.content}{after}") if m.role == "user" else m
            for m in prompt
        )

    @property
    def _catalog(self) -> Catalog | None:
        return self.resources.catalog

    def _lookup(self, item: str) -> str:
        assert self.resources.titles is not None
        return self.resources.titles.lookup(item, self._case.delimiters)

    def _search(self, words: str) -> str:
        assert self.resources.titles is not None
        return self.resources.titles.search(words.strip(), self._case.delimiters)

    @property
    def _limited(self) -> bool:
        return bool(self.options.constrained or self.options.beam or self.options.group)

    def expected_turn(self) -> Turn:
        """A turn of thought. A native call follows the thought, so that turn runs on to its end."""
        stops = () if self.native_calls else ("</think>", *self.tool_stops())
        return Turn(stops, self.options.think_tokens)

    def result_tags(self, call: Call) -> tuple[str, str]:
        is_ours = self.options.titles and call.name in ("lookup", "search")
        return titles.RESULT_TAGS if is_ours else super().result_tags(call)

    @property
    def _sid_turn(self) -> Turn:
        if self._limited:
            return Turn(choices=_ITEMS, beam=self.options.beam)
        return Turn(max_tokens=self._case.sid_format.levels)


def _load(options: RecOptions) -> Items:
    if options.catalog is None:
        return Items()
    counts = rows.count_items(Path(options.popularity)) if options.popularity else None
    catalog = Catalog.read(Path(options.catalog), counts)
    if options.beam and not catalog.popular_items(1):
        log.warning("there is no most-popular baseline: set `popularity` to a file of training histories")
    if options.titles is None:
        return Items(catalog)
    return Items(catalog, Titles(read_titles(Path(options.titles)), catalog))
