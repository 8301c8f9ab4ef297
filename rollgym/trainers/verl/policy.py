"""Generates through verl's server manager, on its SGLang or its vLLM back end."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import aclosing
from functools import lru_cache, partial
from typing import Any, Literal

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.settings import Sampling
from rollgym.errors import Unavailable, first_line
from rollgym.net import HttpClient, parse_url
from rollgym.policies.policy import Branch, Generation, LogprobKind, Lookahead, Policy, Request, WeightSpan
from rollgym.policies.precision import precision_named
from rollgym.policies.served.caches import for_scheduling, pooled
from rollgym.policies.sglang import caches as sglang_caches
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.policies.sglang.wire import stop_hints
from rollgym.policies.tokenizer import Tokenizer
from rollgym.policies.vllm import caches as vllm_caches

log = logging.getLogger(__name__)
_CONTEXT_MARGIN = 7  # SGLang refuses a prompt within 6 of the context length
# A player tries a failed episode again, and must be able to stop within a minute.
_PATIENCE = 10.0


class DirectServers:
    """Asks verl's SGLang servers for the log-probs of given tokens, which verl's own client cannot do.

    Each also serves SGLang's HTTP routes, and verl's load balancer knows it by that address.
    """

    def __init__(self, client: Any, tokenizer: Tokenizer) -> None:
        self._client, self._tokenizer = client, tokenizer
        self._servers: dict[str, SGLangPolicy] = {}
        self._connecting = asyncio.Lock()

    async def next_logprobs(self, request: Request, branches: Sequence[Branch]) -> list[Lookahead] | None:
        # Through the balancer, which keeps an episode on one server and knows which are awake.
        address, _ = await self._client._acquire_server(  # noqa: SLF001  (verl has no public way)
            request.key, prompt_ids=request.ids, sampling_params={}
        )
        try:
            server = await self._server(address)
            found = await server.next_logprobs(request, branches)
        finally:
            self._client._release_server(address, request_id=request.key)  # noqa: SLF001
        # verl does not tell SGLang the version of the weights, so what SGLang says of it means nothing.
        return None if found is None else [Lookahead(each.logprobs, None) for each in found]

    def release(self, key: str) -> None:
        for server in self._servers.values():
            server.release(key)

    async def aclose(self) -> None:
        for server in self._servers.values():
            await server.aclose()

    async def _server(self, address: str) -> SGLangPolicy:
        if address not in self._servers:
            async with self._connecting:
                if address not in self._servers:
                    self._servers[address] = await self._connect(address)
        return self._servers[address]

    async def _connect(self, address: str) -> SGLangPolicy:
        server = SGLangPolicy(f"http://{address}", patience=_PATIENCE)
        try:
            await server.start(self._tokenizer)
        except BaseException:
            await server.aclose()
            raise
        return server


def context_length(model: Any) -> int:
    """What verl's servers take for `max_model_len` when it is unset. `model` is its part of the config."""
    from omegaconf import OmegaConf
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.rollout.utils import get_max_position_embeddings

    bare = OmegaConf.to_container(model, resolve=True) | {
        "load_tokenizer": False,
        "custom_chat_template": None,
    }
    return int(get_max_position_embeddings(omega_conf_to_dataclass(OmegaConf.create(bare)).hf_config))


class VerlPolicy(Policy):
    def __init__(self, manager: Any, rollout: Any, model: str, context: int | None = None) -> None:
        self._manager, self._rollout, self.model, self._context = manager, rollout, model, context
        self.precision = None if rollout.get("quantization") else precision_named(rollout.get("dtype"))
        #: One token's routed experts from any reply, as a pattern for episodes that have none.
        self.experts_row: Any = None
        self._is_sglang = rollout.get("name") == "sglang"
        self.scores_candidates = self._is_sglang
        self._direct: DirectServers | None = None
        override = ((rollout.get("engine_kwargs") or {}).get("sglang") or {}).get("skip_tokenizer_init")
        skips = rollout.get("skip_tokenizer_init", True) if override is None else override
        # A stop string would crash a scheduler that has no tokenizer.
        self._can_stop = not (self._is_sglang and skips)

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        tokenizer = await super().start(tokenizer)
        self._hints = lru_cache(64)(partial(stop_hints, tokenizer=tokenizer))
        self._direct = DirectServers(self._manager, tokenizer)
        if not self._can_stop:
            log.warning(
                "SGLang has no tokenizer, so each turn runs on past its stop tag and is cut afterwards; "
                "actor_rollout_ref.rollout.skip_tokenizer_init=False saves that work"
            )
        return tokenizer

    def room(self, length: int) -> int | None:
        return self._context - _CONTEXT_MARGIN - length if self._context else None

    async def cache_sizes(self) -> Sequence[int | None]:
        """One size for all the servers, since verl's load balancer chooses among them."""
        if not (self._is_sglang or self._rollout.get("enable_prefix_caching", True)):
            return for_scheduling([0])
        # verl has no public way to it. A client that routes by itself has none.
        balancer = getattr(self._manager, "_load_balancer", None)
        names = await balancer.get_all_servers.remote() if balancer else []
        ask = sglang_caches.cache_size if self._is_sglang else vllm_caches.cache_size
        # A server that has an HTTP port is known by its address.
        urls = [parse_url(f"http://{name}") for name in names if name.rpartition(":")[2].isdecimal()]
        async with aclosing(HttpClient(timeout=_PATIENCE)) as http:
            return for_scheduling([pooled(await gather_or_cancel(ask(http, url) for url in urls))])

    async def generate(self, request: Request) -> Generation:
        from ray.exceptions import RayError

        sampling = request.sampling
        # Only names that both back ends know. They take keys out of this dictionary, so it is a new one.
        parameters: dict[str, Any] = {
            "temperature": sampling.effective_temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "repetition_penalty": 1.0,
            "max_tokens": request.max_tokens,
            "logprobs": True,
        }
        if request.stop and self._can_stop:
            parameters["stop"] = list(self._hints(request.stop) if self._is_sglang else request.stop)
        if request.seed_required:
            parameters["sampling_seed" if self._is_sglang else "seed"] = request.seed
        if request.end_ids:
            parameters["stop_token_ids"] = list(request.end_ids)
        try:
            output = await self._manager.generate(
                request.key, prompt_ids=request.ids, sampling_params=parameters
            )
        except (RayError, ConnectionError, TimeoutError) as error:
            if isinstance(error, ValueError | TypeError):
                raise  # the server refused the request, and would again
            raise Unavailable(f"verl's server failed: {first_line(error)}") from None
        ids, logprobs = list(output.token_ids), list(output.log_probs or ())
        aborted = output.stop_reason in ("abort", "aborted")
        if len(ids) != len(logprobs) or not (ids or aborted) or not math.isfinite(sum(logprobs)):
            raise Unavailable(f"verl's server gave {len(ids)} ids without a finite log-prob for each")
        # vLLM says "completed" for both a stop and the cap.
        capped = output.stop_reason == "length" or (
            output.stop_reason != "stop" and len(ids) >= request.max_tokens
        )
        finish: Literal["abort", "length", "stop"] = "length" if capped else "stop"
        if aborted:
            finish = "abort"
        if self.experts_row is None and output.routed_experts is not None and ids:
            self.experts_row = output.routed_experts[:1]
        extra = getattr(output, "extra_fields", None) or {}
        steps = [
            extra[name] for name in ("min_global_steps", "max_global_steps") if extra.get(name) is not None
        ]
        versions = (WeightSpan("-".join(map(str, sorted(set(steps)))), 0, len(ids)),) if steps else ()
        meta = {
            "steps": steps,
            "routed_experts": output.routed_experts,
            "num_preempted": output.num_preempted,
        }
        kind = self._logprob_kind(sampling)
        # verl passes this on from vLLM, and not from SGLang.
        return Generation(
            ids, logprobs, finish, kind, versions, meta, cached_tokens=extra.get("num_cached_tokens")
        )

    async def next_logprobs(self, request: Request, branches: Sequence[Branch]) -> list[Lookahead] | None:
        assert self._direct is not None
        return await self._direct.next_logprobs(request, branches)

    def release(self, key: str) -> None:
        if self._direct:
            self._direct.release(key)

    async def aclose(self) -> None:
        if self._direct:
            await self._direct.aclose()

    def _logprob_kind(self, sampling: Sampling) -> LogprobKind:
        processed = self._is_sglang or self._rollout.get("logprobs_mode") == "processed_logprobs"
        if not (processed and sampling.effective_temperature):
            return "raw"
        # vLLM's processed log-probs are renormalised after top-p and top-k; SGLang's are not.
        return "constrained" if not self._is_sglang and (sampling.top_p < 1 or sampling.top_k) else "tempered"
