"""The options of `recsys`."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollgym.core.choices import GroupDraw
from rollgym.core.settings import Overlong
from rollgym.envs.recsys.ranking import RANK_AWARE
from rollgym.envs.recsys.reward import ONEREC_NAMES, OWN_NAMES, Preset
from rollgym.envs.recsys.rows import Split

_Count = Annotated[int, Meta(ge=1)]


class RecOptions(Struct, frozen=True):
    """The options of the `recsys` environment."""

    catalog: str | None = None
    titles: str | None = None
    popularity: str | None = None
    split: Split = "test"
    history: _Count = 20
    template: str = "A user chose these items, oldest first:\n{history}\nWhich item will they choose next?"
    markers: bool | None = None
    think: bool = True
    think_tokens: _Count | None = None
    switch: Literal["think", "no_think"] | None = None
    force_prefix: bool = False
    max_prompt_tokens: _Count | None = None
    overlong: Overlong | None = None
    constrained: bool = False
    beam: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    preset: Preset | None = None
    reward: str | None = None
    group: Annotated[int, Meta(ge=2, le=100_000)] | None = None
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
