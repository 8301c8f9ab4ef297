"""What the user decides about the check of log-probs, and the reference that it opens."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from rollgym.analysis.audit.logprobs.comparison import Reference
from rollgym.analysis.audit.logprobs.server import ServerReference
from rollgym.errors import InputError
from rollgym.policies.hf.policy import load_model
from rollgym.policies.precision import EPSILON
from rollgym.policies.tokenizer import Tokenizer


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


@contextmanager
def open_reference(
    options: LogprobOptions, tokenizer: Tokenizer | None
) -> Iterator[tuple[Reference | None, Tokenizer | None]]:
    """Yields the reference, if there is a model, and the tokenizer. A server supplies one that is missing."""
    if not options.model:
        yield None, tokenizer
    elif options.is_server:
        with closing(ServerReference(options.model, options.precision)) as server:
            _check_shows_noise(server, options)
            yield server, server.adopt_tokenizer(tokenizer)
    else:
        model = load_model(options.model, options.device)
        copy = None
        if options.precision not in (None, "float32"):
            copy = load_model(options.model, options.device, str(options.precision))
        from rollgym.analysis.audit.logprobs.local import LocalReference  # it needs torch

        yield LocalReference(model, copy), tokenizer


def _check_shows_noise(server: ServerReference, options: LogprobOptions) -> None:
    if options.precision not in (None, "float32") and server.precision is None and options.tolerance is None:
        raise InputError(
            f"the server runs in {server.own_precision}, so it cannot show the noise of {options.precision}; "
            f"start it with --dtype {options.precision}, or give a --tolerance"
        )
