"""An open index folder, which answers a batch of queries at a time."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.seeds import short_digest
from rollgym.data.paths import content_digest, fingerprint_of
from rollgym.devices import require_device
from rollgym.errors import InputError, first_line
from rollgym.tools.search.corpus import PASSAGES, Passage, PassageStore
from rollgym.tools.search.encoder import Encoder
from rollgym.tools.search.manifest import read_manifest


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
        parts = self.manifest.fingerprint, encoding, recipe.search, content_digest(files)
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
            from rollgym.tools.search.bm25 import Bm25

            if search:
                raise InputError("BM25 takes no search parameters")
            if device:
                raise InputError("BM25 runs on the CPU, and takes no device")
            return Bm25.load(folder)
        setting = "search-r1's `retriever_device`, or search_tool's `device`,"
        require_device(device, f"the encoder {recipe.encoding.model}", setting)
        encoder = Encoder(recipe.encoding, device)
        from rollgym.tools.search.dense import FAISS_FILE, Dense

        path = Path(recipe.faiss) if recipe.faiss else folder / FAISS_FILE
        return Dense(path, encoder, len(self._passages), search or recipe.search, use_gpus=not device)
