"""The flags that name a scorer, which `run` and `best-of` share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from rollgym.scorers.scorer import Scorer

ScorerName = Annotated[
    str | None, Option(metavar="SPEC", help="A reward model: hf:MODEL, an SGLang URL or file.py:function.")
]
ScorerFormatName = Annotated[
    str, Option(metavar="NAME", help="chat, pair, response, math-shepherd, openr, qwen-prm, or a YAML file.")
]
ScorerTokenizer = Annotated[str | None, Option(help="By default, the scorer's own.")]
Reduce = Annotated[str, Option(help="How step scores become one: min, last, mean or product.")]
StepSeparator = Annotated[str, Option(help=r"What the policy writes between steps. \n is a newline.")]
BLANK_LINE = r"\n\n"


def make_scorer(name: str | None, layout: str, **settings: Any) -> "Scorer | None":
    from rollgym.scorers.scorer import Scorer

    return Scorer(name, layout, **settings) if name else None


def unescaped(separator: str) -> str:
    return separator.replace(r"\n", "\n")
