"""An open index folder, which answers a batch of queries at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from rollgym.data.paths import fingerprint_of
from rollgym.devices import require_device
from rollgym.errors import InputError, first_line
from rollgym.tools.search.corpus import Passage, PassageStore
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
        self.manifest = manifest = read_manifest(folder)
        try:
            if manifest.corpus and fingerprint_of(Path(manifest.corpus)) != manifest.fingerprint:
                raise InputError(f"{manifest.corpus} has changed since it was indexed")
            self._passages = PassageStore(folder, Path(manifest.corpus) if manifest.corpus else None)
            self._ranker = self._open_ranker(folder, search, device)
        except (OSError, EOFError, ValueError) as error:
            raise InputError(f"cannot open the index {folder}: {first_line(error)}") from None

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
