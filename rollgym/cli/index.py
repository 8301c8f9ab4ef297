"""rollgym index"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from rollgym.cli.terminal import say
from rollgym.errors import InputError


class Method(StrEnum):
    bm25 = "bm25"
    dense = "dense"


def index(
    corpus: Annotated[Path, Argument(help="Rows of {id, contents} or {title, text}.")],
    out: Annotated[Path, Option(metavar="DIR", help="The index folder to make.")],
    method: Method = Method.bm25,
    model: Annotated[str | None, Option(help="The encoder. By default intfloat/e5-small-v2.")] = None,
    query_prefix: Annotated[str | None, Option(help="By default E5's, 'query: '.")] = None,
    passage_prefix: Annotated[str | None, Option(help="By default E5's, 'passage: '.")] = None,
) -> None:
    """Index a corpus for search-r1."""
    from rollgym.tools.search.dense import Encoding
    from rollgym.tools.search.index import build_index

    flags = {"model": model, "query_prefix": query_prefix, "passage_prefix": passage_prefix}
    given = {name: value for name, value in flags.items() if value is not None}
    if given and method is Method.bm25:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} is for --method dense")
    encoding = msgspec.convert(given, Encoding) if method is Method.dense else None
    say(f"indexed {build_index(corpus, out, encoding).passages} passages into {out}")
