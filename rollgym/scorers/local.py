"""Runs a reward model in this process, on batches of whatever is waiting."""

import asyncio
from typing import Any, NamedTuple

from rollgym.errors import Unavailable, require_extra
from rollgym.scorers.backend import Backend, Model, labels_of, load_tokenizer
from rollgym.scorers.encoding import Input
from rollgym.scorers.formats import ScorerFormat

_BATCH_TOKENS = 4096
_BATCH_ROWS = 32


class _Waiting(NamedTuple):
    given: Input
    outcome: asyncio.Future[list[list[float]]]


class LocalBackend(Backend):
    def __init__(self, name: str, layout: ScorerFormat, device: str | None, dtype: str) -> None:
        self._name, self._format, self._device, self._dtype = name, layout, device, dtype
        self._waiting: list[_Waiting] = []
        self._driver: asyncio.Task[None] | None = None

    async def start(self, tokenizer: Any) -> Model:
        require_extra("local", "torch", "A scorer in this process")
        from rollgym.scorers.heads import load_head

        self._model = await asyncio.to_thread(load_head, self._name, self._format, self._device, self._dtype)
        source = await asyncio.to_thread(load_tokenizer, tokenizer or self._name)
        config = self._model.config
        context = getattr(config, "max_position_embeddings", None)
        # An encoder's tokenizer knows of positions that are reserved. A decoder's limit is often stale.
        if not (self._format.candidates or hasattr(self._model, "score")):
            context = min(context or source.model_max_length, source.model_max_length)
        return Model(self._name, source, context, labels_of(config))

    async def read(self, given: Input, candidates: tuple[int, ...]) -> list[list[float]]:
        self._waiting.append(waiting := _Waiting(given, asyncio.get_running_loop().create_future()))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive(candidates))
        return await waiting.outcome

    async def aclose(self) -> None:
        if self._driver:
            self._driver.cancel()
        vars(self).pop("_model", None)

    async def _drive(self, candidates: tuple[int, ...]) -> None:
        while self._waiting:
            # Shortest first, so that little is padding. Those who come meanwhile wait for the next round.
            queue, self._waiting = sorted(self._waiting, key=lambda waiting: len(waiting.given.ids)), []
            while queue := [waiting for waiting in queue if not waiting.outcome.done()]:
                fits = (n * len(w.given.ids) <= _BATCH_TOKENS for n, w in enumerate(queue[:_BATCH_ROWS], 1))
                await self._settle(queue[: max(1, sum(fits))], candidates)

    async def _settle(self, batch: list[_Waiting], candidates: tuple[int, ...]) -> None:
        import torch

        results: list[Any]
        try:
            results = await asyncio.to_thread(self._forward, [waiting.given for waiting in batch], candidates)
        except torch.OutOfMemoryError as error:
            results = [Unavailable(f"the scorer's device is out of memory ({error})")] * len(batch)
        except Exception as error:
            results = [error] * len(batch)
        for (_, outcome), result in zip(batch, results, strict=True):
            if outcome.done():
                continue
            if isinstance(result, Exception):
                outcome.set_exception(result)
            else:
                outcome.set_result(result)

    def _forward(self, batch: list[Input], candidates: tuple[int, ...]) -> list[list[list[float]]]:
        import torch

        model, width = self._model, max(len(given.ids) for given in batch)
        if hasattr(model, "score"):
            # A decoder's classifier reads the last token that is not padding, so no real token may be that.
            used = {token for given in batch for token in given.ids}
            model.config.pad_token_id = next(token for token in range(len(used) + 1) if token not in used)

        def padded(rows: list[list[int]], filler: int = 0) -> Any:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=model.device)

        inputs = {
            "input_ids": padded([given.ids for given in batch], model.config.pad_token_id or 0),
            "attention_mask": padded([[1] * len(given.ids) for given in batch]),
        }
        if batch[0].types:
            inputs["token_type_ids"] = padded([given.types or [] for given in batch])
        places = list(range(width))
        if candidates:
            places = sorted({at for given in batch for at in given.positions})
            inputs |= {"logits_to_keep": torch.tensor(places, device=model.device), "use_cache": False}
        with torch.inference_mode():
            logits = model(**inputs).logits
        logits = (logits[..., list(candidates)] if candidates else logits).float().cpu()
        if logits.ndim == 2:
            return [[row] for row in logits.tolist()]
        column = {at: at if logits.shape[1] == width else n for n, at in enumerate(places)}
        return [
            row[[column[at] for at in given.positions]].tolist()
            for row, given in zip(logits, batch, strict=True)
        ]
