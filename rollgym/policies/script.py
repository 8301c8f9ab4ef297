"""A policy that writes fixed replies, for trying an environment without a model."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from rollgym.core.seeds import short_digest
from rollgym.core.text import stop_end
from rollgym.core.thoughts import CLOSE, ThoughtMarkers
from rollgym.data.files import read_responses
from rollgym.data.paths import fingerprint_of
from rollgym.errors import InputError
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.policies.tokenizer import BYTES, Tokenizer


class ScriptPolicy(Policy):
    """Plays a list of turns in every episode, or replays a responses file. Further turns are empty.

    In a file, a row without `task_id` serves every task that has no row of its own.

    The default tokenizer, `bytes`, has one id for each byte and needs no download.
    """

    def __init__(self, script: Sequence[str] | str | PathLike[str]) -> None:
        self._script = Path(script) if isinstance(script, str | PathLike) else list(script)
        if isinstance(self._script, list) and not all(isinstance(turn, str) for turn in self._script):
            raise InputError(f"a script is a list of texts, one for each turn, not {script!r:.80}")
        self._responses: dict[tuple[str | None, str | None], str | list[str]] = {}

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        if isinstance(self._script, Path):
            self._read(self._script)
        else:
            self._responses = {(None, None): self._script}
            self.model = f"script:{short_digest(ascii(self._script).encode())}"
        self._tokenizer = tokenizer or Tokenizer.load(BYTES)
        if self._tokenizer.eos_id is None:
            raise InputError(f"the tokenizer {self._tokenizer.name!r} has no token to end a turn with")
        self._markers = ThoughtMarkers(own=CLOSE in self._tokenizer.control_texts)
        self._end = self._tokenizer.eos_id
        return self._tokenizer

    async def generate(self, request: Request) -> Generation:
        ids = [*self._tokenizer.encode([(self._reply(request), True)]), self._end]
        kept = ids[: request.max_tokens]
        return Generation(kept, [0.0] * len(kept), "eos" if kept == ids else "length", "none")

    def _read(self, path: Path) -> None:
        self._responses = {}
        for place, task_id, source, written in read_responses(path):
            if (source, task_id) in self._responses:
                raise InputError(f"{place}: a second response for {task_id or 'every task'}")
            self._responses[source, task_id] = written
        self.model = f"script:{fingerprint_of(path)}"

    def _reply(self, request: Request) -> str:
        source, task_id = request.task
        keys = ((source, task_id), (None, task_id), (source, None), (None, None))
        written = next((self._responses[key] for key in keys if key in self._responses), None)
        if written is None:
            raise InputError(f"{self._script} has no response for task {task_id!r} of {source!r}")
        if isinstance(written, list):
            return written[request.turn] if request.turn < len(written) else ""
        for _ in range(request.turn):
            quoted = self._markers.quoted_answers(written, False)
            written = written[stop_end(written, request.stop, quoted) or len(written) :]
        return written
