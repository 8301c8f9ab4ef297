"""The generations in flight, and the step that gives each one its next token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rollgym.devices import on_device
from rollgym.errors import Unavailable
from rollgym.policies.hf.forward import Cache, Feed, choose_forward
from rollgym.policies.hf.threads import Threads
from rollgym.policies.policy import Branch, Generation, Request
from rollgym.policies.tokenizer import Tokenizer

# Bounds the memory of a pass, and how long one prompt holds up the others.
_PREFILL = 512


@dataclass(eq=False)
class GenerationJob:
    """With `branches`, nothing is sampled: `candidates` gets the log-probs that each branch asks for."""

    request: Request
    branches: Sequence[Branch] = ()
    candidates: list[list[float]] = field(default_factory=list)
    aborted: bool = False
    cache: Cache | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=torch.Generator)
    outcome: Generation | Exception | None = None

    def end(self, finish: Literal["stop", "eos", "length", "abort"]) -> None:
        kind: Any = "tempered" if self.request.sampling.effective_temperature else "raw"
        per_token = {"candidates": self.candidates} if self.request.candidates else {}
        self.outcome = Generation(self.ids, self.logprobs, finish, kind, per_token=per_token)


class Batch:
    """Used from one thread only."""

    def __init__(self, model: Any, tokenizer: Tokenizer, kept_caches: int, *, borrowed: bool) -> None:
        """A `borrowed` model belongs to someone who may train it."""
        self.model, self._borrowed = model, borrowed
        self._weights: list[int] = []
        self._threads = Threads()
        with self._inferring(repeatable=True):
            self._forward = choose_forward(model)
        self.can_branch = self._forward.chunks
        self._tokenizer = tokenizer
        eos = model.generation_config.eos_token_id
        self._eos = {tokenizer.eos_id, *(eos if isinstance(eos, list) else [eos])}
        self._kept_caches = kept_caches
        #: By episode, oldest first.
        self._caches: dict[str, Cache] = {}

    def forget(self, key: str) -> None:
        # The last cache stays, for the next episode to take its prompt's start from.
        if cache := self._caches.pop(key, None):
            self._caches[""] = cache
        if self._borrowed and self._caches.keys() == {""}:
            self._caches.clear()  # not every change of weights can be seen, so nothing outlives a rollout

    def step(self, jobs: list[GenerationJob]) -> None:
        with self._inferring(repeatable=any(job.request.seed_required for job in jobs)):
            work = self._plan(jobs)
            if not work:
                return
            try:
                logits = self._forward.step([feed for _, feed, _ in work]).float().cpu()
            except torch.OutOfMemoryError as error:
                self._caches.clear()
                raise Unavailable(f"the device is out of memory; lower the concurrency ({error})") from None
            each = torch.split(logits, [feed.branches or 1 for _, feed, _ in work])
            for (job, _, caught_up), rows in zip(work, each, strict=True):
                if caught_up and job.branches:
                    _look_ahead(job, rows)
                elif caught_up:
                    self._sample(job, rows[0])

    @contextmanager
    def _inferring(self, *, repeatable: bool) -> Iterator[None]:
        if self.model.device.type == "cpu":
            self._threads.adjust(repeatable=repeatable)
        if training := self.model.training:
            self.model.eval()
        try:
            with torch.inference_mode(), on_device(self.model.device):
                yield
        finally:
            if training:
                self.model.train()

    def _plan(self, jobs: list[GenerationJob]) -> list[tuple[GenerationJob, Feed, bool]]:
        work = []
        prefilling = False
        for job in jobs:
            if job.aborted:
                job.end("abort")
                continue
            if job.cache is None:
                if prefilling and job.request.key not in self._caches:
                    continue  # one prompt at a time, so that the next can share what this one computes
                job.cache = self._admit(job)
            fresh = (job.request.ids + job.ids)[len(job.cache.ids) :]
            if job.branches and len(fresh) == 1:
                ids = [token for branch in job.branches for token in (*fresh, *branch.ids)]
                work.append((job, Feed(job.cache, ids, len(job.branches)), True))
                continue
            # Branches start from the last id, so that is held back.
            chunk = fresh[: -1 if job.branches else None][: _PREFILL if self._forward.chunks else None]
            prefilling |= len(chunk) > 1
            work.append((job, Feed(job.cache, chunk), len(chunk) == len(fresh)))
        return work

    def _admit(self, job: GenerationJob) -> Cache:
        request = job.request
        job.generator.manual_seed(request.seed)
        if self._borrowed and (weights := [p._version for p in self.model.parameters()]) != self._weights:
            self._weights = weights
            self._caches.clear()
        own = self._caches.pop(request.key, None) if request.key else None
        cache = self._forward.reuse(request.ids, own, list(self._caches.values()))
        self._caches[request.key] = cache
        if len(self._caches) > self._kept_caches:
            del self._caches[next(iter(self._caches))]
        return cache

    def _sample(self, job: GenerationJob, logits: torch.Tensor) -> None:
        request, sampling = job.request, job.request.sampling
        logprobs = (logits / (sampling.effective_temperature or 1.0)).log_softmax(-1)
        if logprobs.isnan().any():
            job.outcome = Unavailable("the model produced NaN")
            return
        if sampling.effective_temperature:
            allowed = logprobs[None]
            if sampling.top_k:
                allowed = TopKLogitsWarper(sampling.top_k)(None, allowed)
            if sampling.top_p < 1:
                allowed = TopPLogitsWarper(sampling.top_p)(None, allowed)
            # One draw for each token, which is far cheaper than multinomial's one for each entry.
            bounds = allowed[0].double().exp().cumsum(0)
            draw = torch.rand((), generator=job.generator, dtype=torch.float64) * bounds[-1]
            token = int(torch.searchsorted(bounds, draw, right=True))
        else:
            token = int(logprobs.argmax())
        job.ids.append(token)
        job.logprobs.append(float(logprobs[token]))
        if request.candidates:
            job.candidates.append(logprobs[list(request.candidates)].tolist())
        # A tag spans at most one token for each of its bytes.
        if any(stop in self._tokenizer.decode(job.ids[-len(stop.encode()) :]) for stop in request.stop):
            job.end("stop")
        elif token in self._eos or token in request.end_ids:
            job.end("eos")
        elif len(job.ids) >= request.max_tokens:
            job.end("length")


def _look_ahead(job: GenerationJob, logits: torch.Tensor) -> None:
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any():
        job.outcome = Unavailable("the model produced NaN")
        return
    rows = zip(logprobs.numpy(), job.branches, strict=True)
    job.candidates = [row[list(branch.candidates)].tolist() for row, branch in rows]
    job.end("length")
