"""Asks verl's SGLang servers for the log-probs of given tokens, which verl's own client cannot do.

Each of those servers also serves SGLang's HTTP routes, and verl's load balancer knows it by that address.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from rollgym.policies.policy import Branch, Lookahead, Request
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.policies.tokenizer import Tokenizer

# A player tries a failed episode again, and must be able to stop within a minute.
_PATIENCE = 10.0


class DirectServers:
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
