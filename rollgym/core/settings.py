"""Declares every setting, once. Keywords, flags, files and run.json are all derived from these classes.

To add a setting, add a field with an `About`, and read it where it has its effect.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from rollgym.core.transcript import SEPARATOR
from rollgym.errors import InputError

# Who uses a setting. "grading" is `score` and `probe`, and "run" is also an `Engine` made in Python.
RUN = frozenset({"run"})
TRAINERS = frozenset({"slime", "verl", "trl"})
MANY_EPISODES = RUN | TRAINERS
EPISODES = MANY_EPISODES | {"play"}
EVERYONE = EPISODES | {"grading"}

Overlong = Literal["error", "filter", "left", "right", "middle"]
WhenFull = Literal["truncate", "drop_results", "summarize"]
OnError = Literal["stop", "skip"]
_Count = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class About(NamedTuple):
    """What there is to know of a setting beside its type and default."""

    help: str
    #: The name of its flag, and of its key in a file, if that is not the field's own.
    name: str | None = None
    used_by: frozenset[str] = EPISODES
    #: Whether it decides results. A run then stores it, and resumes only under the same value.
    decides: bool = True
    #: Another setting, without which it has no effect.
    needs: str | None = None


class Limits(Struct, frozen=True, kw_only=True):
    """The caps on an episode's turns, tokens and time. One left unset is the environment's default.

    An episode that reaches `turns`, `tokens`, `turn_tokens`, `context` or `deadline` is truncated and graded.
    `deadline` does not count pauses, or the time between an abort and its resume. The first turn always
    begins, and a running one finishes. `tool_seconds` is 600 by default.

    `overlong` says what becomes of a prompt over `prompt_tokens`: an error, which is the default; its task
    is filtered out; or it is cut on the left, on the right or in the middle.

    `when_full` says what becomes of an episode that outgrows its `context`: it is truncated, which is the
    default; or it goes on in a new sequence, without its old tool results or from its own summary.
    """

    turns: Annotated[
        int | None,
        About(
            "Turns in an episode. By default the environment's own, such as 64 for `terminal` and agents, "
            "or else 8. `score` and `probe` have no limit by default.",
            "max_turns",
            EVERYONE,
        ),
    ] = None
    tokens: Annotated[int | None, About("Tokens in a response, observations included.", "max_tokens")] = None
    turn_tokens: Annotated[int | None, About("Tokens in one generation.", "max_turn_tokens")] = None
    observation_tokens: Annotated[
        int | None,
        About("Tokens in one observation, with its markup. More are cut.", "max_observation_tokens"),
    ] = None
    context: Annotated[int | None, About("Tokens in prompt and response together.", "max_context")] = None
    tool_seconds: Annotated[
        float | None,
        About("Seconds for one tool call, or one try at a retriever's URL.", "max_tool_seconds", EVERYONE),
    ] = None
    deadline: Annotated[float | None, About("Seconds after which an episode takes no further turn.")] = None
    prompt_tokens: Annotated[int | None, About("Tokens in a prompt.", "max_prompt_tokens")] = None
    overlong: Annotated[
        Overlong | None, About("For a longer prompt: error, filter, or cut it left, right or middle.")
    ] = None
    when_full: Annotated[
        WhenFull | None, About("For a full context: truncate, or go on after drop_results or summarize.")
    ] = None

    def __post_init__(self) -> None:
        rules = {"overlong": get_args(Overlong), "when_full": get_args(WhenFull)}
        for name, value in asdict(self).items():
            if value is None:
                continue
            if name in rules and value not in rules[name]:
                raise InputError(f"{name} is one of {', '.join(rules[name])}, not {value!r}")
            if name not in rules and not value > 0:
                raise InputError(f"the limit on {name.replace('_', ' ')} must be positive, not {value}")

    def over(self, defaults: "Limits") -> "Limits":
        """These limits, with each one that is unset taken from `defaults`."""
        return replace(defaults, **{name: value for name, value in asdict(self).items() if value is not None})

    @property
    def compacts(self) -> bool:
        """Whether a full context is replaced by a shorter one."""
        return self.when_full not in (None, "truncate")


FALLBACK_LIMITS = Limits(turns=8)


class Defaults(Struct, frozen=True):
    """The settings that an environment asks for, where the user gives none."""

    limits: Limits = Limits()
    temperature: float = 1.0


#: Sent with each request, since SGLang and vLLM fill what it omits from the model's own preferences.
NEUTRAL_SAMPLING = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_SEVERAL_REPLIES = "a request has one reply, so ask for a group of episodes"


#: SGLang's sampling parameters that no `extra` may set, each with what to do in its place.
_RESERVED = {
    "temperature": "use Sampling(temperature=...)",
    "top_p": "use Sampling(top_p=...)",
    "top_k": "use Sampling(top_k=...)",
    "max_new_tokens": "use Limits(turn_tokens=...)",
    "sampling_seed": "give the engine a seed",
    "n": _SEVERAL_REPLIES,
    "beam_width": _SEVERAL_REPLIES,
    "stop_strs": "use `stop`",
    "stop_regex_strs": "use `stop_regex`",
    **dict.fromkeys(("stop_str_max_len", "stop_regex_max_len", "is_normalized"), "the server sets it"),
}


def check_extra_parameters(names: Iterable[str]) -> None:
    """Refuses a parameter that would make what is sampled differ from what is recorded."""
    for name in names:
        if name in _RESERVED:
            raise InputError(f"`extra` cannot set {name}, which the engine controls: {_RESERVED[name]}")


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are sampled. A temperature left unset is the environment's default, and 0 is greedy.

    `extra` holds further sampling parameters for SGLang or vLLM, under the server's own names. Those that
    the engine controls, such as `temperature` and `max_new_tokens`, are refused there.
    """

    temperature: Annotated[
        float | None, About("0 is greedy. By default 1, or the preset's.", used_by=RUN)
    ] = None
    top_p: Annotated[float, About("Sample among the likeliest tokens that add up to this.", used_by=RUN)] = (
        1.0
    )
    top_k: Annotated[int | None, About("Sample among the N likeliest tokens.", used_by=RUN)] = None
    extra: Annotated[dict[str, Any], About("Parameters for SGLang or vLLM.", "sampling_extra", RUN)] = {}

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, or unset, not {self.top_k}")
        check_extra_parameters(self.extra)

    @property
    def effective_temperature(self) -> float:
        """The temperature to sample at, which is 0 for every way of asking for greedy decoding.

        `top_k=1` counts as greedy, since SGLang's log-probs under it would depend on other traffic.
        """
        temperature = 1.0 if self.temperature is None else self.temperature
        return 0.0 if self.top_k == 1 or temperature < 1e-6 else temperature


class Faults(Struct, frozen=True):
    """What an engine does about an episode that raises or hangs.

    With `on_error="stop"` the exception reaches the caller. With "skip" the episode is `failed`, and its
    `notes` hold the traceback. An episode that takes over `episode_seconds` is stopped, and `failed` too.
    Without that limit, each hook and the scorer have an hour.
    """

    on_error: Annotated[
        OnError, About("For an episode that raises: stop, or skip it.", None, MANY_EPISODES, decides=False)
    ] = "stop"
    episode_seconds: Annotated[
        float | None,
        About(
            "Seconds after which an episode is cancelled, and fails.",
            "max_episode_seconds",
            MANY_EPISODES,
            decides=False,
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.on_error not in get_args(OnError):
            raise InputError(f"on_error is stop or skip, not {self.on_error!r}")
        if self.episode_seconds is not None and not 0 < self.episode_seconds < math.inf:
            raise InputError(
                f"the limit on an episode's seconds must be positive, not {self.episode_seconds}"
            )


#: The settings that list functions of rewards. A route of a mix may have its own.
SHAPE_SETTINGS = ("shape", "group_shape")


class Settings(Struct, frozen=True, kw_only=True):
    """How episodes are played, apart from the environment and the policy. `read_settings` makes one."""

    limits: Limits = Limits()
    sampling: Sampling = Sampling()
    faults: Faults = Faults()
    #: A format's name, or a function.
    calls: Annotated[
        Any,
        About(
            "How tools are called: tags, auto for the model's own format, hermes, llama or file.py:function.",
            used_by=EVERYONE,
        ),
    ] = "tags"
    template_args: Annotated[
        dict[str, Any], About("An argument for the chat template.", used_by=EVERYONE)
    ] = {}
    #: A name, a folder or a transformers tokenizer. A run knows it by its fingerprint.
    tokenizer: Annotated[
        Any,
        About(
            "The model or folder whose tokenizer and template to use. By default, the policy's.",
            None,
            EVERYONE - TRAINERS,
            decides=False,
        ),
    ] = None
    seed: Annotated[int | None, About("Makes the run repeatable. Random by default.", used_by=RUN)] = None
    concurrency: Annotated[
        _Count | None,
        About(
            "The most episodes at once in each stream or group: 512 a server, 16 for hf:.",
            None,
            RUN,
            decides=False,
        ),
    ] = None
    schedule: Annotated[
        Literal["cache", "none"],
        About(
            "cache pauses episodes that would not fit a server's KV cache; none never does.",
            None,
            MANY_EPISODES - {"trl"},
            decides=False,
        ),
    ] = "cache"
    max_failures: Annotated[
        _Count, About("How many failures make a lasting outage.", None, MANY_EPISODES, decides=False)
    ] = 32
    #: A `Scorer`, its model's name, or a mapping of its arguments.
    scorer: Annotated[Any, About("A reward model: hf:MODEL, an SGLang URL or file.py:function.")] = None
    scorer_weight: Annotated[_Share, About("The scorer's share of the reward.", needs="scorer")] = 1.0
    step_separator: Annotated[
        Annotated[str, Meta(min_length=1)],
        About(r"What the policy writes between steps. \n is a newline.", needs="scorer"),
    ] = SEPARATOR
    step_beam: Annotated[
        _Count | None, About("Search steps by the scorer, keeping N branches.", used_by=RUN, needs="scorer")
    ] = None
    expand: Annotated[_Count, About("Next steps to try for each branch.", used_by=RUN, needs="step_beam")] = 4
    #: Each is a name or a function.
    shape: Annotated[
        tuple[Any, ...], About("A built-in or file.py:function that changes or masks each reward.")
    ] = ()

    group_shape: Annotated[
        tuple[Any, ...],
        About("A file.py:function that reshapes a group's rewards together.", used_by=MANY_EPISODES),
    ] = ()
    retries: Annotated[
        Annotated[int, Meta(ge=0)],
        About("Further tries for an episode that an outage failed.", None, TRAINERS, decides=False),
    ] = 2
    record: Annotated[
        str | None,
        About("A run folder in which to record some of the groups.", None, TRAINERS, decides=False),
    ] = None
    record_share: Annotated[
        _Share, About("The share of groups to record.", None, TRAINERS, decides=False, needs="record")
    ] = 0.05
    constrained_logprobs: Annotated[
        bool,
        About(
            "Accept constrained decoding, and use a grammar for an agent's JSON.",
            None,
            TRAINERS,
            decides=False,
        ),
    ] = False
    patience: Annotated[
        Annotated[float, Meta(ge=0)],
        About("Seconds to retry the router.", None, frozenset({"slime"}), decides=False),
    ] = 60.0
    metrics: Annotated[
        tuple[str, ...], About("Metrics that every row must have.", None, frozenset({"verl"}), decides=False)
    ] = ()
