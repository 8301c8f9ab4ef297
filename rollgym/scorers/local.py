"""Runs a reward model in this process, on batches of whatever is waiting."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgym.concurrency.batching import Batcher
from rollgym.core.seeds import short_digest
from rollgym.devices import on_device
from rollgym.errors import Unavailable, require_extra
from rollgym.scorers.encoding import Backend, Input, ScorerModel, labels_of, load_tokenizer
from rollgym.scorers.formats import ScorerFormat

_BATCH_TOKENS = 4096
_BATCH_ROWS = 32
#: For each position that is read, the candidates' logits or the head's outputs.
Logits = list[list[float]]


@dataclass(eq=False)
class _ScoringJob:
    given: Input
    candidates: tuple[int, ...]


class LocalBackend(Backend):
    def __init__(self, name: str, layout: ScorerFormat, device: str | None, dtype: str) -> None:
        self._name = name
        self._format = layout
        self._device = device
        self._dtype = dtype
        self._model: Any = None
        self._batcher: Batcher[_ScoringJob, Logits] = Batcher("scorer", _next_batch, self._run)

    async def start(self, tokenizer: Any) -> ScorerModel:
        require_extra("local", "torch", "A scorer in this process")
        from rollgym.scorers.heads import load_head

        self._model = await asyncio.to_thread(load_head, self._name, self._format, self._device, self._dtype)
        source = await asyncio.to_thread(load_tokenizer, tokenizer or self._name)
        config = self._model.config
        context = getattr(config, "max_position_embeddings", None)
        # An encoder's tokenizer knows of positions that are reserved. A decoder's limit is often stale.
        if not (self._format.candidates or hasattr(self._model, "score")):
            context = min(context or source.model_max_length, source.model_max_length)
        files = await asyncio.to_thread(_stamp_files, self._name, source.name_or_path)
        return ScorerModel(self._name, source, context, labels_of(config), files)

    async def read(self, given: Input, candidates: tuple[int, ...]) -> Logits:
        return await self._batcher.submit(_ScoringJob(given, candidates))

    async def aclose(self) -> None:
        await self._batcher.aclose()
        self._model = None

    def _run(self, batch: list[_ScoringJob]) -> list[Logits]:
        import torch

        try:
            # Candidates come from the format, so all jobs have the same.
            return self._forward([job.given for job in batch], batch[0].candidates)
        except torch.OutOfMemoryError as error:
            raise Unavailable(f"the scorer's device is out of memory ({error})") from None

    def _forward(self, batch: list[Input], candidates: tuple[int, ...]) -> list[Logits]:
        import torch

        inputs = self._padded_inputs(batch)
        width = inputs["input_ids"].shape[1]
        positions = sorted({position for given in batch for position in given.positions})
        if candidates:
            # A whole vocabulary's logits at every position would fill the device.
            inputs["logits_to_keep"] = torch.tensor(positions, device=self._model.device)
            inputs["use_cache"] = False
        with torch.inference_mode(), on_device(self._model.device):
            logits = self._model(**inputs).logits
        if candidates:
            logits = logits[..., list(candidates)]
        logits = logits.float().cpu()

        if logits.ndim == 2:  # one score for the whole sequence
            return [[row] for row in logits.tolist()]
        if logits.shape[1] == width:  # a token classifier, or a model that keeps every position anyway
            positions = list(range(width))
        column_of = {position: column for column, position in enumerate(positions)}
        return [
            row[[column_of[position] for position in given.positions]].tolist()
            for row, given in zip(logits, batch, strict=True)
        ]

    def _padded_inputs(self, batch: list[Input]) -> dict[str, Any]:
        import torch

        model = self._model
        width = max(len(given.ids) for given in batch)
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
        return inputs


def _stamp_files(*names: str) -> str | None:
    """A digest of where some models' files are and when they last changed. None if one has no folder."""
    from huggingface_hub import try_to_load_from_cache

    stamps = []
    for name in names:
        folder = Path(name) if name and Path(name).is_dir() else None
        for marker in () if folder else ("tokenizer_config.json", "config.json"):
            with suppress(ValueError):  # it is no name on the Hub
                if isinstance(cached := try_to_load_from_cache(name, marker), str):
                    folder = Path(cached).parent
        if folder is None:
            return None
        for path in sorted(filter(Path.is_file, folder.iterdir())):
            about = path.stat()
            stamps.append((path.resolve(), about.st_size, about.st_mtime_ns, about.st_ctime_ns))
    return short_digest(ascii(stamps).encode())


def _next_batch(waiting: Iterator[_ScoringJob]) -> list[_ScoringJob]:
    """Jobs of like length, so that little is padding. The oldest is among them, so that none starves."""
    jobs = list(waiting)
    batch: list[_ScoringJob] = []
    for job in sorted(jobs, key=lambda job: len(job.given.ids)):
        padded_tokens = (len(batch) + 1) * len(job.given.ids)
        if len(batch) == _BATCH_ROWS or padded_tokens > _BATCH_TOKENS:
            if jobs[0] in batch:
                break
            batch = []
        batch.append(job)
    return batch
