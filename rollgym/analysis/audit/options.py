"""What the user decides about the check of log-probs."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rollgym.errors import InputError
from rollgym.policies.precision import EPSILON


@dataclass(frozen=True)
class LogprobOptions:
    #: A model's name or folder, or an SGLang server's address. Without one, log-probs are not checked.
    model: str | None = None
    device: str | None = None
    #: What the sampler ran in. None is what a run folder records.
    precision: str | None = None
    #: The largest difference that passes. None tests half precision against its noise.
    tolerance: float | None = None
    #: How many episodes to recompute, and the seed that chooses them. None is all.
    sample: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in EPSILON:
            raise InputError(f"--precision is one of {', '.join(EPSILON)}, not {self.precision!r}")
        if self.tolerance is not None and not self.tolerance >= 0:
            raise InputError(f"the tolerance must be 0 or more, not {self.tolerance}")
        if self.sample is not None and not self.model:
            raise InputError(
                "--sample chooses the episodes whose log-probs are recomputed, so it needs --model"
            )
        if self.device and self.is_server:
            raise InputError("--device is for a model in this process, and --model names a server")

    @property
    def is_server(self) -> bool:
        return self.model is not None and self.model.startswith(("http://", "https://"))

    @property
    def local_model(self) -> str | None:
        return None if self.is_server else self.model

    def choose(self, episodes: Sequence[int]) -> Collection[int]:
        """The sample of these episodes' numbers."""
        size = min(self.sample or len(episodes), len(episodes))
        return set(random.Random(self.seed).sample(episodes, size))
