"""An open index folder, which answers a batch of queries at a time."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.seeds import short_digest
from rollgym.data.paths import content_digest, fingerprint_of, weights_digest
from rollgym.devices import require_device
from rollgym.errors import InputError, first_line
from rollgym.retrieval.corpus import PASSAGES, Passage, PassageStore
from rollgym.retrieval.encoder import Encoder, Encoding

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
    """An index folder's index.json. It is written last, so a folder that has one is whole."""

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


class Hit(Struct, frozen=True):
    document: Passage
    score: float


class Ranker(Protocol):
    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        """For each query, the positions and scores of up to `k` passages, best first."""


class Index:
    def __init__(self, folder: Path, search: str | None = None, device: str | None = None) -> None:
        """`search` replaces the FAISS parameters that the folder has.

        With a `device`, a dense index's encoder runs there, and its vectors stay on the CPU.
        """
        self._folder = folder
        self.manifest = manifest = read_manifest(folder)
        try:
            if manifest.corpus and fingerprint_of(Path(manifest.corpus)) != manifest.fingerprint:
                raise InputError(f"{manifest.corpus} has changed since it was indexed")
            self._passages = PassageStore(folder, Path(manifest.corpus) if manifest.corpus else None)
            self._ranker = self._open_ranker(folder, search, device)
        except (OSError, EOFError, ValueError) as error:
            raise InputError(f"cannot open the index {folder}: {first_line(error)}") from None

    @cached_property
    def identity(self) -> str:
        """A digest of the passages and of how they are ranked. It holds no path, so the folder can move."""
        recipe = self.manifest.recipe
        files = [
            *self._folder.glob(PASSAGES),
            *self._folder.glob("*.faiss"),
            *([Path(recipe.faiss)] if recipe.faiss else []),
        ]
        encoding = recipe.encoding and replace(recipe.encoding, model=Path(recipe.encoding.model).name)
        weights = recipe.encoding and weights_digest(recipe.encoding.model)
        parts = self.manifest.fingerprint, encoding, weights, recipe.search, content_digest(files)
        return short_digest(msgspec.json.encode(parts))

    def find(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """Blocks. From one thread at a time."""
        rankings = self._ranker.rank(queries, min(k, len(self._passages)))
        return [[Hit(self._passages[at], score) for at, score in ranking] for ranking in rankings]

    def close(self) -> None:
        self._passages.close()

    def _open_ranker(self, folder: Path, search: str | None, device: str | None) -> Ranker:
        recipe = self.manifest.recipe
        if recipe.encoding is None:
            from rollgym.retrieval.bm25 import Bm25

            if search:
                raise InputError("BM25 takes no search parameters")
            if device:
                raise InputError("BM25 runs on the CPU, and takes no device")
            return Bm25.load(folder)
        setting = "search-r1's `retriever_device`, or search_tool's `device`,"
        require_device(device, f"the encoder {recipe.encoding.model}", setting)
        encoder = Encoder(recipe.encoding, device)
        from rollgym.retrieval.dense import FAISS_FILE, Dense

        path = Path(recipe.faiss) if recipe.faiss else folder / FAISS_FILE
        return Dense(path, encoder, len(self._passages), search or recipe.search, use_gpus=not device)
