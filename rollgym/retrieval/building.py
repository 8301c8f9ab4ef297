"""Builds an index folder, in stages that a killed build need not repeat.

Encoding and tokenising save their progress as they go. The first stage, which copies the corpus, and the
last, which assembles the index, start over.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import filelock
import msgspec
from msgspec.structs import replace
from platformdirs import user_cache_path

from rollgym.core.seeds import short_digest
from rollgym.data.paths import atomic_write, expand, fingerprint_of
from rollgym.errors import InputError
from rollgym.retrieval import corpus as corpora
from rollgym.retrieval.encoder import Encoder, Encoding
from rollgym.retrieval.index import FORMAT, MANIFEST, WORK, Manifest, Recipe, read_manifest

SMALL_CORPUS_BYTES = 50_000_000
# Raised when a corpus comes to give other passages, so that an index cached before then is not used.
_READING = 2
_LOCK, _STAMP = ".lock", "stamp.json"
#: Opens a stage by its name and total, and gives a function to call with how much is done.
Stages = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]


def _silent(name: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda done: None)


def build_index(
    corpus: Path, out: Path, recipe: Recipe | None = None, stages: Stages = _silent, *, wait: bool = False
) -> Manifest:
    """Goes on with an unfinished build, and returns a finished one as it is."""
    recipe = _anywhere(recipe or Recipe())
    fingerprint = fingerprint_of(corpus)
    ours = (out / MANIFEST).exists() or (out / WORK).exists()
    if out.exists() and not ours and (not out.is_dir() or {path.name for path in out.iterdir()} - {_LOCK}):
        raise InputError(f"{out} is neither empty nor an index; choose another folder")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(out / _LOCK, timeout=-1 if wait else 0):
            if not (out / MANIFEST).exists():
                _Build(corpus, out, recipe, fingerprint, stages).run()
            manifest = read_manifest(out)
            shutil.rmtree(out / WORK, ignore_errors=True)
    except filelock.Timeout:
        raise InputError(f"another process is building {out}") from None
    if (manifest.recipe, manifest.fingerprint) != (recipe, fingerprint):
        raise InputError(f"{out} holds an index of another corpus or other settings; choose another folder")
    return manifest


def stored_encoding(out: Path) -> Encoding | None:
    """That of the index in this folder, or of the vectors that an unfinished build has made."""
    if (out / MANIFEST).exists():
        return read_manifest(out).recipe.encoding
    if any(path.stat().st_size for path in (out / WORK).glob("vectors*")):
        with suppress(OSError, msgspec.DecodeError):  # the build then refuses the folder
            stamp = msgspec.json.decode(
                (out / WORK / _STAMP).read_bytes(), type=tuple[str, Encoding, bool, object]
            )
            return stamp[1]
    return None


def index_for(path: Path, stages: Stages = _silent) -> Path:
    """The path itself if it is an index folder, whole or not, and else the index of a small corpus."""
    return path if (path / MANIFEST).exists() or (path / WORK).exists() else cached_index(path, None, stages)


def cached_index(corpus: Path, recipe: Recipe | None = None, stages: Stages = _silent) -> Path:
    """A small corpus's BM25 index, or an adopted FAISS file's offset table, built once for each content."""
    if recipe is None and sum(part.stat().st_size for part in expand(corpus)) > SMALL_CORPUS_BYTES:
        raise InputError(
            f"{corpus} is over {SMALL_CORPUS_BYTES // 10**6} MB, too large to index on the way. "
            f"Run `rollgym index {corpus} --out DIR --method bm25` once, and use DIR."
        )
    how = (_anywhere(recipe), str(corpus.resolve())) if recipe else _READING
    identity = [fingerprint_of(corpus), how]
    digest = short_digest(msgspec.json.encode(identity), 24)
    folder = Path(os.environ.get("ROLLGYM_CACHE") or user_cache_path("rollgym")) / f"index-{FORMAT}-{digest}"
    if not (folder / MANIFEST).exists():
        build_index(corpus, folder, recipe, stages, wait=True)
    return folder


def _anywhere(recipe: Recipe) -> Recipe:
    """With absolute paths, so that the index opens from any folder."""
    if (encoding := recipe.encoding) and Path(encoding.model).is_dir():
        encoding = replace(encoding, model=str(Path(encoding.model).resolve()))
    return replace(recipe, encoding=encoding, faiss=recipe.faiss and str(Path(recipe.faiss).resolve()))


class _Build:
    def __init__(self, corpus: Path, out: Path, recipe: Recipe, fingerprint: str, stages: Stages) -> None:
        self._corpus, self._out, self._work = corpus, out, out / WORK
        self._recipe, self._fingerprint, self._stages = recipe, fingerprint, stages

    def run(self) -> None:
        recipe, out = self._recipe, self._out
        # All that can be refused comes before the hours of reading and encoding.
        encoder = Encoder(recipe.encoding) if recipe.encoding else None
        finish = self._plan_dense(encoder) if encoder else self._bm25
        self._claim()
        in_place = (
            self._corpus.resolve()
            if recipe.faiss and not recipe.columns and corpora.is_plain_lines(self._corpus)
            else None
        )
        if not (out / corpora.OFFSETS).exists():
            with self._stages("passages read", None) as progress:
                if in_place:
                    corpora.locate_passages(in_place, out, progress)
                else:
                    corpora.copy_passages(self._corpus, recipe.columns, out, progress)
        passages = corpora.PassageStore(out, in_place)
        try:
            if not len(passages):
                raise InputError(f"{self._corpus}: the file has no passages")
            finish(passages)
        finally:
            passages.close()
        manifest = Manifest(
            method="dense" if encoder else "bm25",
            passages=len(passages),
            recipe=recipe,
            fingerprint=self._fingerprint,
            corpus=str(in_place) if in_place else None,
        )
        for path in (path for path in out.rglob("*") if path.is_file()):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        with atomic_write(out / MANIFEST, locked=True) as draft:
            draft.write(msgspec.json.format(msgspec.json.encode(manifest)))

    def _claim(self) -> None:
        """Work is kept for the same corpus and encoding, even if the kind of FAISS index has changed."""
        stamp = self._work / _STAMP
        wanted = msgspec.json.encode(
            [self._fingerprint, self._recipe.encoding, bool(self._recipe.faiss), self._recipe.columns]
        )
        if stamp.exists() and stamp.read_bytes() == wanted:
            return
        if any(path.stat().st_size for path in self._work.glob("vectors*")):
            raise InputError(
                f"{self._out} holds vectors from a build of another corpus or encoder. "
                "Run that command again, or remove the folder."
            )
        for name in (corpora.OFFSETS, corpora.PASSAGES):
            (self._out / name).unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir()
        stamp.write_bytes(wanted)

    def _bm25(self, passages: corpora.PassageStore) -> None:
        from rollgym.retrieval.bm25 import build_bm25

        with self._stages("passages tokenised", len(passages)) as progress:
            build_bm25(passages, self._out, self._work, progress)

    def _plan_dense(self, encoder: Encoder) -> Callable[[corpora.PassageStore], object]:
        import faiss

        from rollgym.retrieval import dense

        recipe = self._recipe
        if recipe.faiss:
            path = Path(recipe.faiss)
            dense.Dense.check(path, encoder, None, recipe.search)
            return lambda passages: dense.check_adopted(path, encoder, passages, recipe.search)
        index = dense.new_index(recipe.factory, encoder.dimensions, recipe.search)

        def finish(passages: corpora.PassageStore) -> None:
            with self._stages("passages encoded", len(passages)) as progress:
                vectors = dense.encode_passages(passages, encoder, self._work / "vectors.f32", progress)
            with self._stages("vectors indexed", len(passages)) as progress:
                progress(0)
                dense.fill_index(index, vectors, recipe.sample)
                faiss.write_index(index, str(self._out / dense.FAISS_FILE))
                progress(len(passages))

        return finish
