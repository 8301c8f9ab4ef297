"""What a reward model was trained to read, and where its score is."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import msgspec

from rollgym.data.settings import read_mapping
from rollgym.errors import InputError


class ScorerFormat(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a reward model's input is laid out, and where its score is read.

    With a `step_tag` there is a score for each step, and otherwise one for the whole response.
    """

    #: Text with `{response}` in it, and perhaps `{question}`. "chat" is the scorer's own chat template, and
    #: "pair" its tokenizer's two segments.
    template: str = "chat"
    #: A system message, for the template "chat".
    system: str | None = None
    #: What goes after each step.
    step_tag: str | None = None
    #: What goes between a tag and the next step.
    step_joiner: str = ""
    #: A good token and a bad one. The score is the good one's share of their probability, after a tag.
    candidates: tuple[str, str] | None = None
    #: Without `candidates`, the class whose probability is the score, by name or number. The default is the
    #: last. A head with one output gives that output as it is.
    label: int | str | None = None
    #: A limit on the input, below the model's own.
    max_tokens: int | None = None
    #: Whether an input over the limit is `cut` into overlapping windows, or raises an `error`.
    overlong: Literal["cut", "error"] = "cut"

    def __post_init__(self) -> None:
        if self.template not in ("chat", "pair") and self.template.count("{response}") != 1:
            raise InputError('a scorer\'s template is "chat", "pair", or text with one {response} in it')
        if self.template == "pair" and (self.step_tag or self.candidates):
            raise InputError("a pair has one score from a classifier, so no step_tag or candidates")
        if self.system and self.template != "chat":
            raise InputError('`system` needs the template "chat"')
        if self.candidates and self.label is not None:
            raise InputError("a score is read from `candidates` or from a `label`, not both")
        if self.step_tag == "" or (self.max_tokens is not None and self.max_tokens < 8):
            raise InputError("a step_tag cannot be empty, nor max_tokens below 8")


_PLAIN = "{question} {response}"
FORMATS = {
    "chat": ScorerFormat(),
    "pair": ScorerFormat(template="pair"),
    "response": ScorerFormat(template="{response}"),
    # The spaces belong to the tokens, as they do in these models' training text.
    "math-shepherd": ScorerFormat(template=_PLAIN, step_tag=" ки", step_joiner="\n", candidates=(" +", " -")),
    "openr": ScorerFormat(template=_PLAIN, step_tag=" \n\n\n\n\n", step_joiner=" ", candidates=(" +", " -")),
    "qwen-prm": ScorerFormat(
        system="Please reason step by step, and put your final answer within \\boxed{}.",
        step_tag="<extra_0>",
        label=1,
    ),
}
FormatName = str | PathLike[str] | Mapping[str, Any] | ScorerFormat


def to_format(given: FormatName) -> ScorerFormat:
    """From a built-in's name, a YAML or JSON file, or a mapping."""
    if isinstance(given, ScorerFormat):
        return given
    if isinstance(given, str) and given in FORMATS:
        return FORMATS[given]
    if not (isinstance(given, Mapping) or Path(given).expanduser().is_file()):
        raise InputError(f"no scorer format {str(given)!r}: name a file, or {', '.join(FORMATS)}")
    try:
        return msgspec.convert(
            given if isinstance(given, Mapping) else read_mapping(Path(given)), ScorerFormat
        )
    except msgspec.ValidationError as error:
        where = "" if isinstance(given, Mapping) else f" in {given}"
        raise InputError(f"bad scorer format{where}: {str(error).replace('`$.', '`')}") from None
