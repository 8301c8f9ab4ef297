"""Turns texts into vectors, with a transformers model."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from rollgym.devices import choose_device, on_device
from rollgym.errors import InputError, first_line, require_extra

DEFAULT_MODEL = "intfloat/e5-small-v2"


class Encoding(Struct, frozen=True):
    """Stored with the index, so that a query cannot be encoded differently from the passages.

    The defaults are those of the default model. `published_settings` gives another's.
    """

    model: str = DEFAULT_MODEL
    pooling: Literal["mean", "cls"] = "mean"
    normalize: bool = True
    query_prefix: str = "query: "
    passage_prefix: str = "passage: "
    max_tokens: int = 512


class Encoder:
    def __init__(self, encoding: Encoding, device: str | None = None) -> None:
        for module in ("torch", "faiss"):
            require_extra("local", module, "Dense retrieval")
        import torch
        from transformers import AutoModel, AutoTokenizer

        self.encoding = encoding
        self._device = choose_device(device)
        self._batch = 16 if self._device == "cpu" else 128
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(encoding.model, trust_remote_code=False)
            model = AutoModel.from_pretrained(encoding.model, dtype=torch.float32, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the encoder {encoding.model!r}: {first_line(error)}") from None
        if self._tokenizer.pad_token is None:
            raise InputError(
                f"{encoding.model!r} cannot encode a batch, since its tokenizer has no pad token"
            )
        self._model = model.to(self._device).eval()
        self._max_tokens = min(encoding.max_tokens, self._tokenizer.model_max_length)
        self.dimensions: int = self.encode(["a"]).shape[1]

    def encode(self, texts: Sequence[str]) -> Any:
        """A float32 row for each text, which has its prefix already."""
        import torch

        # Texts of like length go together, to waste little on padding.
        order = torch.tensor(list(map(len, texts))).argsort(stable=True)
        with torch.inference_mode(), on_device(self._model.device):
            batches = ([texts[row] for row in rows] for rows in torch.split(order, self._batch))
            vectors = torch.cat(list(map(self._pooled, batches)))[order.argsort()]
        return (torch.nn.functional.normalize(vectors) if self.encoding.normalize else vectors).numpy()

    def _pooled(self, texts: list[str]) -> Any:
        settings = {
            "padding": True,
            "padding_side": "right",
            "truncation": True,
            "max_length": self._max_tokens,
        }
        batch = self._tokenizer(texts, return_tensors="pt", **settings).to(self._device)
        states = self._model(**batch).last_hidden_state
        if self.encoding.pooling == "cls":
            return states[:, 0].cpu()
        mask = batch["attention_mask"][..., None]
        return ((states * mask).sum(1) / mask.sum(1)).cpu()
