"""rollgym add-sids"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollgym.cli.terminal import say
from rollgym.errors import InputError


def add_sids(
    model: Annotated[str, Argument(help="A model's name or folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to make.")],
    catalog: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The items and their semantic IDs. By default, OpenOneRec's codes are added."
        ),
    ] = None,
    tokenizer_only: Annotated[bool, Option("--tokenizer-only", help="Leave the weights out.")] = False,
) -> None:
    """Copy a model, with a token for each semantic ID code. The new embeddings are untrained."""
    from rollgym.policies.hf.policy import load_model
    from rollgym.policies.tokenizer import BYTES, Tokenizer
    from rollgym.rollout.sid_tokens import add_sid_tokens

    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use; name a new or empty folder")
    tokenizer = Tokenizer.load(model).source
    weights = None if tokenizer_only or model == BYTES else load_model(model, "cpu")
    added = add_sid_tokens(tokenizer, catalog, weights)
    if weights is not None:
        from transformers import AutoConfig

        # Back to the precision it was saved in, or a 16-bit model would double in size.
        weights.to(AutoConfig.from_pretrained(model).dtype or weights.dtype)
    for part in (tokenizer,) if weights is None else (tokenizer, weights):
        part.save_pretrained(out)
    untrained = " Their embeddings are untrained." if added and weights is not None else ""
    say(f"Added {added} tokens, and saved to {out}.{untrained}")
