"""Opens the reference that `--model` names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from rollgym.analysis.audit.logprobs.reference import Reference
from rollgym.analysis.audit.logprobs.server import ServerReference
from rollgym.analysis.audit.options import LogprobOptions
from rollgym.errors import InputError
from rollgym.policies.hf.loading import load_model
from rollgym.policies.tokenizer import Tokenizer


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
