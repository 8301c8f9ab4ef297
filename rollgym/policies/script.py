"""A policy that writes fixed replies, for trying an environment without a model."""

from os import PathLike
from pathlib import Path

from rollgym.core.tags import stop_end
from rollgym.data.paths import fingerprint_of
from rollgym.data.responses import read_responses
from rollgym.errors import InputError
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.policies.tokenizer import BYTES, Tokenizer


class ScriptPolicy(Policy):
    """Replays a responses file. A row without `task_id` serves every task that has no row of its own."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = Path(path)
        self._responses: dict[tuple[str | None, str | None], str | list[str]] = {}

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        self._responses = {}
        for place, task_id, source, written in read_responses(self._path):
            if (source, task_id) in self._responses:
                raise InputError(f"{place}: a second response for {task_id or 'every task'}")
            self._responses[source, task_id] = written
        self.model = f"script:{fingerprint_of(self._path)}"
        self._tokenizer = tokenizer or Tokenizer.load(BYTES)
        if self._tokenizer.eos_id is None:
            raise InputError(f"the tokenizer {self._tokenizer.name!r} has no token to end a turn with")
        self._end = self._tokenizer.eos_id
        return self._tokenizer

    async def generate(self, request: Request) -> Generation:
        ids = [*self._tokenizer.encode([(self._reply(request), True)]), self._end]
        kept = ids[: request.max_tokens]
        return Generation(kept, [0.0] * len(kept), "eos" if kept == ids else "length", "none")

    def _reply(self, request: Request) -> str:
        source, task_id = request.task
        keys = ((source, task_id), (None, task_id), (source, None), (None, None))
        written = next((self._responses[key] for key in keys if key in self._responses), None)
        if written is None:
            raise InputError(f"{self._path} has no response for task {task_id!r} of {source!r}")
        if isinstance(written, list):
            return written[request.turn] if request.turn < len(written) else ""
        for _ in range(request.turn):
            written = written[stop_end(written, request.stop) or len(written) :]
        return written
