"""rollgym index"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict
from typer import Argument, Option

from rollgym.cli.arguments import ColumnNames, column_names
from rollgym.cli.terminal import complain, progress_bar, say
from rollgym.core.options import parse_options
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.retrieval.encoder import Encoding

SearchParameters = Annotated[
    str | None,
    Option(
        "--search",
        help="FAISS's search parameters. By default the index folder's, or nprobe=32 or efSearch=128.",
    ),
]


class Method(StrEnum):
    bm25 = "bm25"
    dense = "dense"


def index(
    context: typer.Context,
    corpus: Annotated[Path, Argument(help="The passages, as rows of {id, contents} or {title, text}.")],
    out: Annotated[Path, Option(metavar="DIR", help="The index folder to make.")],
    method: Annotated[
        Method | None, Option(help="How to rank passages. By default bm25, or dense with --faiss.")
    ] = None,
    model: Annotated[
        str | None, Option(help="A dense index's encoder. By default intfloat/e5-small-v2.")
    ] = None,
    pooling: Annotated[
        str | None,
        Option(help="How tokens become one vector: mean or cls. By default the encoder's own, or mean."),
    ] = None,
    normalize: Annotated[
        bool | None,
        Option(help="Whether vectors get length 1. By default as the encoder says, or else they do."),
    ] = None,
    query_prefix: Annotated[
        str | None, Option(help="The text before each query. By default the encoder's own, or none.")
    ] = None,
    passage_prefix: Annotated[
        str | None, Option(help="The text before each passage. By default the encoder's own, or none.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest input. By default the encoder's own, up to 512.")
    ] = None,
    factory: Annotated[
        str | None, Option(help="A FAISS factory string, such as HNSW32 or IVF65536,PQ96. By default Flat.")
    ] = None,
    sample: Annotated[
        int | None,
        Option(min=1, help="Vectors to train on, by default 262144. IVF wants at least 39 for each list."),
    ] = None,
    search: SearchParameters = None,
    faiss: Annotated[
        Path | None, Option(metavar="FILE", help="Adopt this FAISS index of the corpus, and encode nothing.")
    ] = None,
    columns: ColumnNames = None,
) -> None:
    """Index a corpus for search-r1. After an interruption, the same command resumes."""
    from rollgym.retrieval.building import build_index, stored_encoding
    from rollgym.retrieval.index import Recipe

    text = _given(model=model, pooling=pooling, normalize=normalize, max_tokens=max_tokens)
    text |= _given(query_prefix=query_prefix, passage_prefix=passage_prefix)
    vectors = _given(factory=factory, sample=sample, search=search, faiss=faiss and str(faiss))
    dense = method is Method.dense or (method is None and faiss is not None)
    if not dense and (stray := [*text, *vectors]):
        raise InputError(f"--{stray[0].replace('_', '-')} is for --method dense")
    if faiss and (factory or sample):
        raise InputError("--faiss adopts an index as it is, so --factory and --sample do not apply")
    recipe = Recipe(
        encoding=encoding_of(text, adopting=faiss is not None, stored=stored_encoding(out))
        if dense
        else None,
        columns=column_names(context, columns),
        **vectors,
    )
    if encoding := recipe.encoding:
        complain(
            f"{encoding.pooling} pooling, with {encoding.query_prefix!r} before a query "
            f"and {encoding.passage_prefix!r} before a passage"
        )
    try:
        say(f"indexed {build_index(corpus, out, recipe, stage).passages} passages into {out}")
    except KeyboardInterrupt:
        complain("interrupted; the same command resumes")
        raise typer.Exit(1) from None


def encoding_of(flags: dict[str, Any], *, adopting: bool, stored: "Encoding | None" = None) -> "Encoding":
    """What the flags leave unset is as `stored`, so that a build resumes, or else as the encoder says."""
    from rollgym.retrieval.encoder import DEFAULT_MODEL, Encoding
    from rollgym.retrieval.published import published_settings

    if adopting and not flags.get("model"):
        raise InputError(
            "name the encoder that made the FAISS file with --model; Search-R1's is intfloat/e5-base-v2"
        )
    model = flags.get("model", DEFAULT_MODEL)
    if stored and stored.model in (model, str(Path(model).resolve())):
        settings = asdict(stored)
    else:
        settings = published_settings(model, own_pooling="pooling" not in flags)
    encoding: Encoding = parse_options(Encoding, settings | flags, "the encoder")
    return encoding


@contextmanager
def stage(name: str, total: int | None) -> Iterator[Callable[[int], None]]:
    with progress_bar(name) as update:
        yield lambda done: update(done, total, 0)


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
