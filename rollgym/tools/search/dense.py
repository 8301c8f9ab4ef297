"""Ranks passages by the cosine of mean-pooled embeddings."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from rollgym.errors import InputError, first_line, require_torch

_BATCH = 16
_CHUNK = 1024


class Encoding(Struct, frozen=True):
    """Stored with the index, so that a query cannot be encoded differently from the passages."""

    model: str = "intfloat/e5-small-v2"
    query_prefix: str = "query: "
    passage_prefix: str = "passage: "
    max_tokens: int = 512


class Encoder:
    def __init__(self, encoding: Encoding) -> None:
        require_torch("Dense retrieval")
        import torch
        from transformers import AutoModel, AutoTokenizer

        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(encoding.model, trust_remote_code=False)
            model = AutoModel.from_pretrained(encoding.model, dtype=torch.float32, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the encoder {encoding.model!r}: {first_line(error)}") from None
        self._model = model.to(self._device).eval()
        self._max_tokens = min(encoding.max_tokens, self._tokenizer.model_max_length)

    def encode(self, texts: list[str]) -> Any:
        """Unit vectors, one row for each text."""
        import torch

        # Texts of like length go together, to waste little on padding.
        order = torch.tensor(list(map(len, texts))).argsort()
        sums = []
        with torch.inference_mode():
            for rows in torch.split(order, _BATCH):
                batch = self._tokenizer(
                    [texts[row] for row in rows],
                    padding=True,
                    truncation=True,
                    max_length=self._max_tokens,
                    return_tensors="pt",
                ).to(self._device)
                states = self._model(**batch).last_hidden_state
                sums.append((states * batch["attention_mask"][..., None]).sum(1).cpu())
        return torch.nn.functional.normalize(torch.cat(sums)[order.argsort()]).numpy()


class Dense:
    def __init__(self, folder: Path, encoding: Encoding) -> None:
        self._encoder = Encoder(encoding)
        self._prefix = encoding.query_prefix
        import faiss

        self._index = faiss.read_index(str(folder / "dense.faiss"))

    @staticmethod
    def build(passages: Iterable[str], folder: Path, encoding: Encoding) -> None:
        encoder = Encoder(encoding)
        import faiss

        index = faiss.IndexFlatIP(encoder.encode([""]).shape[1])
        texts = (encoding.passage_prefix + passage for passage in passages)
        while chunk := list(islice(texts, _CHUNK)):
            index.add(encoder.encode(chunk))
        faiss.write_index(index, str(folder / "dense.faiss"))

    def rank(self, query: str, k: int) -> list[int]:
        _, positions = self._index.search(self._encoder.encode([self._prefix + query]), k)
        return [int(position) for position in positions[0] if position >= 0]
