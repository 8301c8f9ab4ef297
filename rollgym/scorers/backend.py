"""What a scorer asks of a model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from rollgym.errors import InputError, first_line
from rollgym.scorers.encoding import Input


class Model(NamedTuple):
    """What a back end found out when it started."""

    name: str
    tokenizer: Any
    max_tokens: int | None
    #: A classifier's labels, where they are known.
    labels: list[str] | None
    #: Changes whenever the model's files do. None where they cannot be seen.
    files: str | None = None


class Backend(ABC):
    @abstractmethod
    async def start(self, tokenizer: Any) -> Model:
        """`tokenizer` is a name to use in place of the model's own."""

    @abstractmethod
    async def read(self, given: Input, candidates: tuple[int, ...]) -> list[list[float]]:
        """For each position, the candidates' logits, up to a constant; or with none, the head's outputs.

        Raises `TooLong` if the input is more than the model takes.
        """

    @abstractmethod
    async def aclose(self) -> None: ...


def load_tokenizer(name: Any) -> Any:
    from transformers import AutoTokenizer

    if hasattr(name, "convert_ids_to_tokens"):
        return name
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the scorer's tokenizer {name!r}: {first_line(error)}") from None


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[n]) for n in range(config.num_labels)]
