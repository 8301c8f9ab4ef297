"""An index folder's index.json. It is written last, so a folder that has one is whole."""

from pathlib import Path
from typing import Literal

import msgspec

from rollgym.errors import InputError, first_line
from rollgym.tools.search.encoder import Encoding

FORMAT = 1
MANIFEST, WORK = "index.json", "building"


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """What to build. Dense with an `encoding`, else BM25."""

    encoding: Encoding | None = None
    factory: str = "Flat"
    #: How many vectors train an index that needs it.
    sample: int = 262_144
    #: FAISS's search parameters, such as "nprobe=64".
    search: str | None = None
    #: A FAISS file to use where it lies, in place of building one.
    faiss: str | None = None
    #: The corpus's own names for `id`, `contents`, `title` or `text`.
    columns: dict[str, str] = {}


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    method: Literal["bm25", "dense"]
    passages: int
    recipe: Recipe
    #: Of the corpus file, to know it again.
    fingerprint: str
    #: Set where passages are read from the user's own file.
    corpus: str | None = None


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        if (folder / WORK).is_dir():
            raise InputError(f"{folder} is only partly built; run the same `rollgym index` command again")
        raise InputError(f"{folder} has no {MANIFEST}; make an index with `rollgym index`")
    try:
        fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict)
        if fields.get("format") != FORMAT:
            raise ValueError(f"its format is {fields.get('format')}, and this rollgym reads {FORMAT}")
        return msgspec.convert(fields, Manifest)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"cannot open the index {folder}: {first_line(error)}") from None
