"""The settings that every adapter takes."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from rollgym.core.options import parse_options
from rollgym.core.records import Limits
from rollgym.core.transcript import SEPARATOR
from rollgym.envs.mix import parse_limits
from rollgym.envs.spec import EnvSpec, as_spec
from rollgym.errors import InputError
from rollgym.rollout.faults.handling import OnError
from rollgym.scorers.scorer import Scorer


class Config(Struct, frozen=True, kw_only=True):
    #: A name, a class or a spec.
    env: Any
    options: dict[str, Any] = {}
    limits: Any = None
    #: A format's name, or a function.
    calls: Any = "tags"
    template_args: dict[str, Any] = {}
    retries: Annotated[int, Meta(ge=0)] = 2
    max_failures: Annotated[int, Meta(ge=1)] = 32
    patience: Annotated[float, Meta(ge=0)] = 60.0
    record: str | None = None
    record_share: Annotated[float, Meta(ge=0, le=1)] = 0.05
    metrics: tuple[str, ...] = ()
    constrained_logprobs: bool = False
    #: A `Scorer`, or its arguments.
    scorer: Any = None
    scorer_weight: Annotated[float, Meta(ge=0, le=1)] = 1.0
    step_separator: str = SEPARATOR
    #: A shape, or a list of them.
    shape: Any = None
    on_error: OnError = "stop"
    max_episode_seconds: Annotated[float, Meta(gt=0)] | None = None

    @staticmethod
    def parse(given: Any) -> "Config":
        if not isinstance(given, Mapping):
            raise InputError(f"rollgym's settings must be a mapping with at least `env`, not {given!r:.60}")
        config: Config = parse_options(Config, given, "rollgym")
        return config

    @property
    def spec(self) -> EnvSpec:
        return as_spec(self.env, self.options)

    def make_scorer(self) -> Scorer | None:
        if self.scorer is None or isinstance(self.scorer, Scorer):
            return self.scorer
        try:
            return Scorer(**self.scorer)
        except TypeError as error:
            raise InputError(f"`scorer` is a mapping of a Scorer's arguments: {error}") from None

    @property
    def checked_limits(self) -> Limits:
        return parse_limits(self.limits)
