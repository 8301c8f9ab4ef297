"""Ranks passages by their vectors, in a FAISS index."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from rollgym.errors import InputError
from rollgym.retrieval.corpus import PassageStore
from rollgym.retrieval.encoder import Encoder

log = logging.getLogger(__name__)
FAISS_FILE = "dense.faiss"
# Fixed, so that a resumed build pads its batches as an unbroken one does, and gets the same vectors.
_CHUNK = 1024
_SMALLEST_FOR_BLAS = 4
# How many passages must look for themselves in an adopted index, and among how many hits.
_TRIED, _HITS = 32, 10
# The least cosine of a passage's two vectors. A compressed index keeps only a likeness of its own.
_EXACT_COSINE, _COMPRESSED_COSINE = 0.9, 0.5
# FAISS's own defaults, of 1 and 16, miss much.
_THOROUGH = ("nprobe=32", "efSearch=128")


class Dense:
    def __init__(
        self, path: Path, encoder: Encoder, passages: int, parameters: str | None, *, use_gpus: bool = True
    ) -> None:
        """`parameters` are FAISS's, such as "nprobe=64"."""
        self._encoder = encoder
        index = self.check(path, encoder, passages, parameters)
        self._index = _on_gpus(index) if use_gpus else index

    @staticmethod
    def check(path: Path, encoder: Encoder, passages: int | None, parameters: str | None) -> Any:
        index = read_faiss(path)
        if passages is not None and index.ntotal != passages:
            raise InputError(f"{path} has {index.ntotal} vectors, but the corpus has {passages} passages")
        if index.d != encoder.dimensions:
            raise InputError(
                f"{path} has vectors of {index.d} dimensions, but {encoder.encoding.model} gives "
                f"{encoder.dimensions}; name the encoder that made them with --model"
            )
        tune(index, parameters)
        return index

    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        vectors = self._encoder.encode([self._encoder.encoding.query_prefix + query for query in queries])
        return _search(self._index, vectors, k)


def _search(index: Any, vectors: Any, k: int) -> list[list[tuple[int, float]]]:
    # By default FAISS reads a flat index once for each query, unless there are hundreds.
    threshold = faiss.cvar.distance_compute_blas_threshold
    faiss.cvar.distance_compute_blas_threshold = 1 if len(vectors) >= _SMALLEST_FOR_BLAS else threshold
    try:
        scores, positions = index.search(vectors, k)
    finally:
        faiss.cvar.distance_compute_blas_threshold = threshold
    pairs = zip(positions.tolist(), scores.tolist(), strict=True)
    return [[hit for hit in zip(*pair, strict=True) if hit[0] >= 0] for pair in pairs]


def check_adopted(path: Path, encoder: Encoder, passages: PassageStore, parameters: str | None) -> None:
    """Refuse vectors that this encoder did not make of these passages. Most must find themselves."""
    index = Dense.check(path, encoder, len(passages), parameters)
    rows = np.random.default_rng(0).choice(len(passages), min(_TRIED, len(passages)), replace=False)
    texts = [passages[row].contents for row in rows.tolist()]
    vectors = encoder.encode([encoder.encoding.passage_prefix + text for text in texts])
    # In a tiny index, ten hits would hold any passage by chance.
    rankings = _search(index, vectors, max(1, min(_HITS, len(passages) // _HITS)))
    with suppress(RuntimeError):
        faiss.extract_index_ivf(index).make_direct_map()  # without which it gives no vector back
    found = sum(
        any(
            at < len(passages) and passages[at].contents == text and _holds(index, at, vector)
            for at, _ in ranking
        )
        for text, vector, ranking in zip(texts, vectors, rankings, strict=True)
    )
    if 2 * found < len(texts):
        raise InputError(
            f"only {found} of {len(texts)} passages, encoded by {encoder.encoding.model}, find themselves in "
            f"{path}. Name the encoder that made it with --model, and the corpus in the same order. "
            "`rollgym index --faiss` also takes its pooling and prefixes."
        )


def _holds(index: Any, at: int, vector: Any) -> bool:
    """Whether a stored vector is like this one. Related encoders find each other's passages."""
    try:
        stored = index.reconstruct(at)
    except RuntimeError:  # this kind of index cannot say
        return True
    exact = isinstance(index, faiss.IndexFlat | faiss.IndexHNSWFlat | faiss.IndexIVFFlat)
    cosine = vector @ stored / np.linalg.norm(vector) / np.linalg.norm(stored)
    return bool(cosine >= (_EXACT_COSINE if exact else _COMPRESSED_COSINE))


def read_faiss(path: Path) -> Any:
    """Mapped where FAISS can, so that it opens at once and processes share its pages."""
    mapped = getattr(faiss, "IO_FLAG_MMAP_IFC", faiss.IO_FLAG_MMAP) | faiss.IO_FLAG_READ_ONLY
    with suppress(RuntimeError):
        return faiss.read_index(str(path), mapped)
    try:
        return faiss.read_index(str(path))
    except (RuntimeError, MemoryError) as error:
        raise InputError(f"{path} is not a readable FAISS index: {_gist(error)}") from None


def tune(index: Any, parameters: str | None) -> None:
    space = faiss.ParameterSpace()
    for default in _THOROUGH:
        with suppress(RuntimeError):
            space.set_index_parameters(index, default)
    try:
        if parameters:
            space.set_index_parameters(index, parameters)
    except RuntimeError as error:
        raise InputError(f"this index does not take {parameters!r}: {_gist(error)}") from None


def new_index(factory: str, dimensions: int, parameters: str | None) -> Any:
    try:
        index = faiss.index_factory(dimensions, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise InputError(
            f"FAISS cannot make {factory!r} of {dimensions} dimensions: {_gist(error)}"
        ) from None
    tune(index, parameters)
    return index


def encode_passages(
    passages: PassageStore, encoder: Encoder, path: Path, progress: Callable[[int], None]
) -> Any:
    """Appends to `path` what it lacks, and returns all the vectors, mapped."""
    row_bytes = 4 * encoder.dimensions
    with path.open("ab") as file:
        done = file.tell() // row_bytes
        done -= 0 if done == len(passages) else done % _CHUNK
        file.truncate(done * row_bytes)
        for start in range(done, len(passages), _CHUNK):
            progress(start)
            texts = [encoder.encoding.passage_prefix + text for text in passages.texts(start, _CHUNK)]
            file.write(encoder.encode(texts).tobytes())
            file.flush()
            os.fsync(file.fileno())
    progress(len(passages))
    return np.memmap(path, np.float32, "r", shape=(len(passages), encoder.dimensions))


def fill_index(index: Any, vectors: Any, sample: int) -> None:
    try:
        if not index.is_trained:
            rows = np.random.default_rng(0).choice(len(vectors), min(sample, len(vectors)), replace=False)
            index.train(vectors[np.sort(rows)])
        index.add(vectors)
    except RuntimeError as error:
        raise InputError(f"FAISS cannot build this index of {len(vectors)} vectors: {_gist(error)}") from None


def _on_gpus(index: Any) -> Any:
    if not faiss.get_num_gpus():
        return index
    options = faiss.GpuMultipleClonerOptions()
    options.shard = options.useFloat16 = True
    try:
        return faiss.index_cpu_to_all_gpus(index, options)
    except RuntimeError as error:
        log.warning("the index stays on the CPU: %s", _gist(error))
        return index


def _gist(error: BaseException) -> str:
    """Without FAISS's C++ signature, file and failed condition."""
    return str(error).strip().rpartition("failed: ")[2].rpartition(".cpp:")[2].lstrip("0123456789: ")[:300]
