"""A reward model with its format, or a function, behind one coroutine."""

import asyncio
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from rollgym.concurrency.holding import SharedResource
from rollgym.core.transcript import Transcript
from rollgym.devices import require_device
from rollgym.errors import InputError, Refused, TooLong, Unavailable
from rollgym.plugins import anchored, fingerprint, helper_files, load
from rollgym.scorers.encoding import Backend, Input, TranscriptEncoder
from rollgym.scorers.formats import FormatName, to_format
from rollgym.scorers.judge import Judge
from rollgym.scorers.local import LocalBackend
from rollgym.scorers.served import CandidatesBackend, ClassifyBackend
from rollgym.scorers.verdicts import UNJUDGED

Reduction = Literal["min", "last", "mean", "product"]
_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "last": lambda steps: steps[-1],
    "mean": fmean,
    "product": math.prod,
}
_UNKNOWN_CONTEXT = 4096
#: A server that refuses so short an input does not refuse it for its length.
_SHORTEST_WINDOW = 64


class Score(NamedTuple):
    """A scorer's verdict on one transcript."""

    #: The `steps` reduced to one number. It is 0 for a response without steps.
    value: float
    #: One for each step, or a single one from an outcome model.
    steps: tuple[float, ...]
    #: Whether the input could not be read whole, and so was cut into windows or got the lowest score.
    overlong: bool = False


class Scorer(SharedResource):
    """A reward model, which scores a whole response or each of its steps.

    Use it as `async with Scorer(model, format) as scorer`, or give it to an `Engine`, or to several.

    `model` is `hf:MODEL`, an SGLang URL, `file.py:function`, `package.module:function`, or a function
    from a `Transcript` to a number or to one for each step. A `Judge` is such a function.

    `format` is a built-in's name, a YAML or JSON file, a mapping or a `ScorerFormat`. `reduce` makes one
    value of the steps' scores: `min`, `last`, `mean` or `product`. `tokenizer` replaces the model's own.
    `device` and `dtype` are for `hf:`, and `patience` is the seconds for which a server is tried again.
    """

    def __init__(
        self,
        model: str | Callable[[Transcript], Any],
        format: FormatName = "chat",
        *,
        reduce: Reduction = "min",
        tokenizer: Any = None,
        device: str | None = None,
        dtype: str = "float32",
        patience: float = 60.0,
    ) -> None:
        super().__init__()
        if reduce not in _REDUCTIONS:
            raise InputError(f"step scores are reduced by {', '.join(_REDUCTIONS)}, not {reduce!r}")
        if not (callable(model) or (isinstance(model, str) and ":" in model)):
            raise InputError(f"a scorer is hf:MODEL, http://HOST:PORT or file.py:function, not {model!r}")
        self.format, self.reduce = to_format(format), reduce
        _refuse_unused(model, format=format != "chat", tokenizer=tokenizer is not None, device=bool(device))
        self.model = anchored(model) if isinstance(model, str) else model
        self._tokenizer, self._device, self._dtype = tokenizer, device, dtype
        self._patience = patience
        self._backend: Backend | None = None
        self._function: Callable[[Transcript], Any] | None = None
        #: What decides the step scores, for settings and caches. Set on opening.
        self.identity: dict[str, Any] = {}
        #: Changes whenever the data behind that identity does. None where that cannot be seen.
        self.version: str | None = None

    async def score(self, transcript: Transcript) -> Score:
        """Score one transcript. Raises `Unavailable` in an outage."""
        score, _ = await self.score_with_notes(transcript)
        return score

    async def score_with_notes(self, transcript: Transcript) -> tuple[Score, dict[str, str]]:
        """Score one transcript, and return any notes that came with the score, such as a judge's reasons."""
        if isinstance(self._function, Judge):
            reward = await self._function(transcript)
            return self.reduced([reward.value], overlong=bool(reward.metrics.get(UNJUDGED))), reward.notes
        if self._function:
            try:
                return self.reduced(await self._call(self._function, transcript)), {}
            except TooLong as error:
                return self.reduced([0.0], overlong=True), {"too_long": str(error)}
        return await self._read(transcript), {}

    async def _read(self, transcript: Transcript) -> Score:
        if self._backend is None:
            raise RuntimeError("the scorer is not open; use it in `async with`")
        limit = None
        while True:
            inputs, overlong = self._encoder.encode(transcript, limit)
            try:
                return self.reduced(await self._step_scores(self._backend, inputs), overlong)
            except (TooLong, Refused) as error:
                # A server, or a proxy before it, may take less than it says.
                limit = max(len(given.ids) for given in inputs) // 2
                if limit < _SHORTEST_WINDOW:
                    raise Refused(f"the scorer takes not even a short input: {error}") from None

    async def _step_scores(self, backend: Backend, inputs: Sequence[Input]) -> list[float]:
        steps: dict[int, float] = {}
        for given in inputs:
            positions = await backend.read(given, self._encoder.candidates)
            for step, score in enumerate(map(self._step_score, positions), given.first_step):
                if not math.isfinite(score):
                    raise Unavailable("the scorer's model produced NaN")
                steps[step] = min(score, steps.get(step, score))
        return list(steps.values())

    def reduced(self, steps: Sequence[float], overlong: bool = False) -> Score:
        """Reduce step scores to one score. A response without steps scores 0."""
        return Score(_REDUCTIONS[self.reduce](steps) if steps else 0.0, tuple(steps), overlong)

    async def _open(self) -> None:
        model, layout = self.model, self.format
        if callable(model) or not model.startswith(("hf:", "http://", "https://")):
            function = model if callable(model) else load(model, "function")
            self.identity = _identify(function, None if callable(model) else model)
            if isinstance(function, Judge):
                await function.__aenter__()
                self.identity["judge"] = function.identity
            self._function = function
            return
        if model.startswith("hf:"):
            require_device(self._device, f"the scorer {model}", "the scorer's `device`")
            self._backend = LocalBackend(model.removeprefix("hf:"), layout, self._device, self._dtype)
        elif layout.candidates:
            self._backend = CandidatesBackend(model, self._patience)
        else:
            self._backend = ClassifyBackend(model, self._patience)
        about = await self._backend.start(self._tokenizer)
        limit = min(filter(None, (layout.max_tokens, about.max_tokens)), default=_UNKNOWN_CONTEXT)
        self._encoder = TranscriptEncoder(about.tokenizer, layout, limit)
        self._encoder.encode(Transcript.of("?", "."))  # so that a template's faults show now
        self._label = 0 if layout.candidates else _label_index(layout.label, about.labels)
        self.version = about.files
        self.identity = {
            "model": about.name,
            "tokenizer": about.tokenizer.name_or_path,
            "dtype": self._dtype,
            "format": msgspec.to_builtins(layout) | {"max_tokens": limit},
        }

    async def _close(self) -> None:
        backend, function, self._backend, self._function = self._backend, self._function, None, None
        if isinstance(function, Judge):
            await function.__aexit__(None, None, None)
        if backend:
            await backend.aclose()

    def _step_score(self, outputs: Sequence[float]) -> float:
        """A single output as it is, or else the label's share of a softmax."""
        if len(outputs) == 1:
            return outputs[0]
        shares = np.exp(np.subtract(outputs, max(outputs)))
        return float(shares[self._label] / shares.sum())

    async def _call(self, function: Callable[[Transcript], Any], transcript: Transcript) -> list[float]:
        if inspect.iscoroutinefunction(function):
            value = function(transcript)
        else:
            value = await asyncio.to_thread(function, transcript)
        if inspect.isawaitable(value):
            value = await value
        if hasattr(value, "tolist"):  # an array or a tensor
            value = value.tolist()
        per_step = isinstance(value, list | tuple)
        if per_step and len(value) != len(transcript.steps):
            raise InputError(f"the scorer gave {len(value)} scores for {len(transcript.steps)} steps")
        steps = list(value) if per_step else [value]
        if not all(isinstance(step, int | float) and math.isfinite(step) for step in steps):
            raise InputError(f"the scorer gave {value!r:.60}, which is not a finite number or a list of them")
        return list(map(float, steps))


def _refuse_unused(model: object, **given: bool) -> None:
    name = model if isinstance(model, str) else ""
    is_model = name.startswith(("hf:", "http://", "https://"))
    used = {"format": is_model, "tokenizer": is_model, "device": name.startswith("hf:")}
    if unused := [argument for argument, is_given in given.items() if is_given and not used[argument]]:
        kind = "a server" if is_model else "a function"
        raise InputError(f"the scorer's {' and '.join(unused)} would have no effect, since it is {kind}")


def _label_index(label: int | str | None, labels: list[str] | None) -> int:
    if label is None:
        return -1
    if isinstance(label, int) and label >= 0 and (not labels or label < len(labels)):
        return label
    if labels and label in labels:
        return labels.index(str(label))
    raise InputError(f"the scorer has no label {label!r}; it has {', '.join(labels or ['numbers only'])}")


def _identify(function: Any, target: str | None) -> dict[str, Any]:
    """Identify a function by its name, the whole files that hold it, and the helpers that those import.

    Lambdas, partials and instances have no name of their own, so the `target` that named one counts.
    """
    place, _, name = (target or "").rpartition(":")
    files = [Path(place)] if place.endswith(".py") else _source_files(sys.modules.get(place))
    files += _source_files(function)
    identity = {
        "function": name or getattr(function, "__qualname__", type(function).__qualname__),
        "code": fingerprint(files),
    }
    if helpers := helper_files(files):
        identity["helpers"] = fingerprint(helpers)
    return identity


def _source_files(value: Any) -> list[Path]:
    """The file of a module or function, if it has one."""
    with suppress(OSError, TypeError):
        if (path := Path(inspect.getfile(value))).is_file():
            return [path]
    return []


def make_scorer(given: Any) -> Scorer | None:
    """The scorer for the setting `scorer`, which may also be a model or a mapping of arguments."""
    if given is None or isinstance(given, Scorer):
        return given
    try:
        return Scorer(**given) if isinstance(given, Mapping) else Scorer(given)
    except TypeError as error:
        raise InputError(f"`scorer` is a mapping of a Scorer's arguments: {error}") from None
