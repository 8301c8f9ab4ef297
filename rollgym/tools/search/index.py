"""The index folder: building one, and searching it in this process."""

import asyncio
import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import msgspec
from platformdirs import user_cache_path

from rollgym.errors import InputError, first_line
from rollgym.tools.search.bm25 import Bm25
from rollgym.tools.search.corpus import PassageStore, read_corpus
from rollgym.tools.search.dense import Dense, Encoding

FORMAT = 1
SMALL_CORPUS_BYTES = 50_000_000


class Manifest(msgspec.Struct, frozen=True):
    format: int
    method: Literal["bm25", "dense"]
    passages: int
    encoding: Encoding | None = None


def build_index(corpus: Path, out: Path, encoding: Encoding | None = None) -> Manifest:
    """Dense with an `encoding`, else BM25. The folder appears only when it is whole."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists; remove it or choose another folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch, "index")
        folder.mkdir()
        count = PassageStore.write(read_corpus(corpus), folder)
        if not count:
            raise InputError(f"{corpus}: the file has no passages")
        if encoding:
            Dense.build(PassageStore(folder), folder, encoding)
        else:
            Bm25.build(PassageStore(folder), folder)
        manifest = Manifest(FORMAT, "dense" if encoding else "bm25", count, encoding)
        (folder / "index.json").write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        folder.replace(out)
    return manifest


def cached_index(corpus: Path) -> Path:
    """The BM25 index of a small corpus, built once for each content."""
    if corpus.stat().st_size > SMALL_CORPUS_BYTES:
        raise InputError(
            f"{corpus} is over {SMALL_CORPUS_BYTES // 10**6} MB, too large to index on the way. "
            f"Run `rollgym index {corpus} --out DIR --method bm25` once, and use retriever=DIR."
        )
    digest = hashlib.sha256(corpus.read_bytes()).hexdigest()[:24]
    cache = Path(os.environ.get("ROLLGYM_CACHE") or user_cache_path("rollgym"))
    folder = cache / f"bm25-{FORMAT}-{digest}"
    if not (folder / "index.json").exists():
        try:
            build_index(corpus, folder)
        except (OSError, InputError):
            if not (folder / "index.json").exists():  # else another worker got there first
                raise
    return folder


class Index:
    """Searches an index folder, off the event loop."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "index.json").is_file():
            raise InputError(f"{folder} has no index.json; make an index with `rollgym index`")
        try:
            fields = msgspec.json.decode((folder / "index.json").read_bytes(), type=dict)
            if fields.get("format") != FORMAT:
                raise ValueError(f"its format is {fields.get('format')}, and this rollgym reads {FORMAT}")
            manifest = msgspec.convert(fields, Manifest)
            self._passages = PassageStore(folder)
            self._ranker = Dense(folder, manifest.encoding) if manifest.encoding else Bm25(folder)
        except (OSError, EOFError, ValueError, RuntimeError, msgspec.DecodeError) as error:
            raise InputError(f"cannot open the index {folder}: {first_line(error)}") from None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollgym-search")

    async def search(self, query: str, k: int, timeout: float | None = None) -> list[str]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._search, query, k)

    def _search(self, query: str, k: int) -> list[str]:
        return [self._passages[at] for at in self._ranker.rank(query, min(k, len(self._passages)))]

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
