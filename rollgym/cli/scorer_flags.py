"""The flags that say how a scorer is run, which `run` and `best-of` share."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from rollgym.errors import InputError

SERVED = ("http://", "https://", "vllm:", "openai:")
ScorerFormatName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="chat by default, pair, response, math-shepherd, openr, qwen-prm, or a YAML file.",
    ),
]
ScorerTokenizer = Annotated[str | None, Option(help="By default, the scorer's own.")]
Reduce = Annotated[
    str | None, Option(help="How step scores become one: min by default, last, mean or product.")
]
Device = Annotated[str | None, Option(help="For hf:. By default cuda, mps or cpu.")]
Dtype = Annotated[str | None, Option(help="For hf:. float32 by default, bfloat16 or float16.")]


def scorer_arguments(
    given: Any, layout: str | None, tokenizer: str | None, reduce: str | None
) -> dict[str, Any]:
    """A `Scorer`'s arguments: those of the setting `scorer`, under the flags'. Empty without a scorer."""
    flags = only_given(format=layout, tokenizer=tokenizer, reduce=reduce)
    if not given and flags:
        raise InputError("--scorer-format, --scorer-tokenizer and --reduce have no effect without --scorer")
    if not given:
        return {}
    return (dict(given) if isinstance(given, Mapping) else {"model": given}) | flags


def share_out(flags: dict[str, Any], policy: str, scorer: dict[str, Any]) -> dict[str, Any]:
    """Add `--device`, `--dtype` and `--patience` to the scorer's arguments where they apply to it.

    Returns those that apply to the policy. One that applies to neither is refused.
    """
    for_policy = {}
    for name, value in flags.items():
        kinds = SERVED if name == "patience" else ("hf:",)
        to_scorer = str(scorer.get("model")).startswith(kinds)
        if to_scorer:
            scorer[name] = value
        if policy.startswith(kinds):
            for_policy[name] = value
        elif not to_scorer:
            what = "a server" if name == "patience" else "an hf: model"
            raise InputError(f"--{name} has no effect here: it is for {what}, as the policy or the scorer")
    return for_policy


def only_given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
