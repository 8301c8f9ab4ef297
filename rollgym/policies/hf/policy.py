"""The `hf:` policy: hands requests to a thread that runs them as one batch."""

import asyncio
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rollgym.concurrency import heartbeat
from rollgym.concurrency.batching import Batcher
from rollgym.devices import choose_device, torch_dtype
from rollgym.errors import InputError, first_line, require_extra
from rollgym.policies.policy import Branch, Generation, Lookahead, Policy, Request, WeightSpan
from rollgym.policies.precision import coarsest, precision_named
from rollgym.policies.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rollgym.policies.hf.batch import GenerationJob

# A pass holds a row of logits for each branch, and a mask that grows with their square.
_BRANCHES = 256
# How many of each tensor's weights identify it. Training moves nearly all of them.
_SAMPLED_WEIGHTS = 1 << 16


class TransformersPolicy(Policy):
    """Runs a model in this process, on up to `batch_size` episodes at once.

    `model` is a name, a folder or a loaded model. Batching is checked against its ordinary forward pass at
    start-up. One that fails that check, or has recurrent layers or length-dependent RoPE, runs one episode
    at a time, with a warning.

    The device defaults to CUDA, then MPS, then the CPU. Only float32 reproduces log-probs to 1e-3.
    """

    scores_candidates = True

    def __init__(
        self, model: Any, *, device: str | None = None, dtype: str = "float32", batch_size: int = 16
    ) -> None:
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        self._source = model
        self._device = device
        self._dtype = dtype
        self._name: str = model if isinstance(model, str) else model.name_or_path
        self.model = self._name if dtype == "float32" else f"{self._name} in {dtype}"
        self.concurrency = batch_size
        #: A label for the weights, which whoever trains the model keeps up to date.
        self.weight_version: str | None = None
        self._batcher: Batcher[GenerationJob, Generation] = Batcher("model", self._oldest, self._step)
        self._loaded = False

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        require_extra("local", "torch", "The hf: policy")
        tokenizer = await asyncio.wrap_future(self._batcher.call(partial(self._load, tokenizer)))
        self._loaded = True
        return tokenizer

    def _load(self, given: Tokenizer | None) -> Tokenizer:
        from rollgym.policies.hf.batch import Batch

        by_name = isinstance(self._source, str)
        model = load_model(self._source, self._device, self._dtype) if by_name else self._source
        tokenizer = given or Tokenizer.load(self._name)
        if getattr(model, "hf_quantizer", None) is None:
            # A trainer that wraps the model in autocast has already set a precision.
            self.precision = coarsest([self.precision, precision_named(model.dtype)])
        else:
            self.precision = None
        self._id_limit = model.get_input_embeddings().num_embeddings
        if given and by_name and given.name != self._name and not _is_own(given, self._name):
            raise InputError(f"the tokenizer {given.name!r} is not that of {self.model}: it gives other ids")
        self._context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._batch = Batch(model, tokenizer, kept_caches=2 * self.concurrency, borrowed=not by_name)
        return tokenizer

    def depends_on(self) -> Mapping[str, Any]:
        digest = hashlib.sha256()
        for tensor in self._batch.model.parameters():
            if not tensor.is_meta:  # which stands for weights that were offloaded
                sample = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED_WEIGHTS]
                digest.update(sample.float().cpu().numpy().tobytes())
        config = Path(self._name or "") / "config.json"
        return {
            "weights": digest.hexdigest()[:16],
            "config": config if self._name and config.is_file() else None,
        }

    def room(self, length: int) -> int | None:
        return None if self._context is None else self._context - length

    async def generate(self, request: Request) -> Generation:
        from rollgym.policies.hf.batch import GenerationJob

        if request.sampling.extra:
            raise InputError(f"the hf: policy takes no {', '.join(request.sampling.extra)}")
        generation = await self._run(GenerationJob(request))
        if self.weight_version is None:
            return generation
        return replace(generation, weight_versions=(WeightSpan(self.weight_version, 0, len(generation.ids)),))

    async def next_logprobs(self, request: Request, branches: Sequence[Branch]) -> list[Lookahead] | None:
        """Score all the branches' candidates together, over one copy of the prefix's cache."""
        from rollgym.policies.hf.batch import GenerationJob

        if not self._batch.can_branch:
            # Several at once cannot all go on from the episode's one cache.
            if len(branches) > 1:
                request = replace(request, key="")
            return await super().next_logprobs(request, branches)
        largest_candidate = max(max(branch.candidates) for branch in branches)
        replace(request, ids=[largest_candidate]).check_ids(self._id_limit)
        found: list[Lookahead] = []
        for start in range(0, len(branches), _BRANCHES):
            job = GenerationJob(request, branches[start : start + _BRANCHES])
            if (await self._run(job)).finish == "abort":
                return None
            found += (Lookahead(logprobs, self.weight_version) for logprobs in job.candidates)
        return found

    async def _run(self, job: "GenerationJob") -> Generation:
        job.request.check_ids(self._id_limit)
        return await self._batcher.submit(job)

    def abort(self, key: str) -> None:
        for job in self._batcher:
            if job.request.key == key:
                job.aborted = True

    def release(self, key: str) -> None:
        if self._loaded:
            self._batcher.call(partial(self._batch.forget, key))

    async def aclose(self) -> None:
        self._loaded = False
        await self._batcher.aclose()
        vars(self).pop("_batch", None)  # it holds the weights

    def _oldest(self, waiting: Iterator["GenerationJob"]) -> list["GenerationJob"]:
        heartbeat.beat()  # this runs on the loop after each pass
        return list(islice(waiting, self.concurrency))

    def _step(self, jobs: list["GenerationJob"]) -> list[Generation | Exception | None]:
        """One pass of the model. A job without an outcome yet stays for the next."""
        self._batch.step(jobs)
        return [job.outcome for job in jobs]


def _is_own(tokenizer: Tokenizer, model: str) -> bool:
    try:
        own = Tokenizer.load(model)
    except InputError:
        return True  # a checkpoint saved without its tokenizer, so there is nothing to compare
    # For such a checkpoint transformers may also make up an empty one.
    return own.size < 256 or own.fingerprint == tokenizer.fingerprint


def load_model(name: str, device: str | None = None, dtype: str = "float32") -> Any:
    require_extra("local", "torch", f"Running {name} in this process")
    precision = torch_dtype(dtype)
    device = choose_device(device)
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=precision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name!r}: {first_line(error)}") from None
    return model.to(device).eval()
