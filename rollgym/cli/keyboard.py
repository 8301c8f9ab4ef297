"""A person as the policy, and an environment that says what it does."""

import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from rollgym.cli.terminal import say
from rollgym.core.records import Action, Call, Observation
from rollgym.core.text import stop_end
from rollgym.envs.spec import EnvSpec
from rollgym.errors import RollgymError
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.tool import Result


class KeyboardPolicy(Policy):
    """Shows exactly the tokens that a model would read."""

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        self._tokenizer, self._seen = await super().start(tokenizer), 0
        return self._tokenizer

    async def generate(self, request: Request) -> Generation:
        tokenizer, new = self._tokenizer, request.ids[self._seen :]
        say(f"\n{'observation' if request.turn else 'prompt'}, {len(new)} tokens", "bold")
        say(tokenizer.decode(new), "cyan")
        tags = f"{', '.join(request.stop)} or " if request.stop else ""
        say(f"\nturn {request.turn + 1}, which ends at {tags}a line with only a full stop", "bold")
        try:
            text = _read_turn(request.stop)
        except KeyboardInterrupt:
            text = None
        if text is None:
            return Generation([], [], "abort", "none")
        ids = tokenizer.encode([(text, True)])
        if stop := find_stop(tokenizer, ids, request.stop):
            if rest := text[len(stop.text) :].strip():
                say(f"dropped after the stop tag: {rest!r}", "yellow")
            ids = ids[: stop.kept]
        elif tokenizer.eos_id is not None:
            ids.append(tokenizer.eos_id)
        kept = ids[: request.max_tokens]
        say(f"{len(kept)} tokens", "dim")
        self._seen = len(request.ids) + len(kept)
        if kept != ids:
            return Generation(kept, [0.0] * len(kept), "length", "none")
        return Generation(kept, [0.0] * len(kept), "stop" if stop else "eos", "none")


def _read_turn(stops: Sequence[str]) -> str | None:
    """This blocks the event loop, on which nothing else is waiting."""
    text = ""
    while stop_end(text, stops) is None:
        if not (line := _read_line()):
            return text.removesuffix("\n") or None
        if line.rstrip("\r\n") == ".":
            break
        text += line
    return text.removesuffix("\n")


def _read_line() -> str:
    """At Ctrl-C, asyncio's own handler would only cancel a task, and leave the read waiting."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return sys.stdin.readline()
    finally:
        signal.signal(signal.SIGINT, handler)


def narrated(spec: EnvSpec, bugs: list[Exception]) -> EnvSpec:
    """A tool's bug is shown and added to `bugs`, and the episode goes on."""
    kind: Any = spec.env_class

    async def astep(self: Any, action: Action) -> Observation | None:
        started = time.perf_counter()
        observation: Observation | None = await kind.astep(self, action)
        outcome = "ends the episode" if observation is None or observation.end else "answers"
        if observation is not None and observation.reward:
            outcome = f"pays {observation.reward:g} and {outcome}"
        say(f"the environment {outcome} after {1000 * (time.perf_counter() - started):.0f} ms", "dim")
        return observation

    async def run_calls(self: Any, calls: Sequence[Call]) -> list[Result]:
        for call in calls:
            arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
            say(
                f"call: {call.name}({arguments}){f', not parsed: {call.error}' if call.error else ''}",
                "magenta",
            )
        try:
            results: list[Result] = await kind.run_calls(self, calls)
        except RollgymError:
            raise
        except Exception as error:
            bugs.append(error)
            say("".join(traceback.format_exception(error)).rstrip(), "red")
            return [Result(f"Error: the tool raised {error!r}", ok=False)] * len(calls)
        return results

    return EnvSpec(type(kind.__name__, (kind,), {"astep": astep, "run_calls": run_calls}), spec.given)
