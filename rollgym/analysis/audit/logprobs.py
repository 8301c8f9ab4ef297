"""Recomputes the log-probs of sampled tokens. What a difference means is decided in `tolerance`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollgym.rollout.record import Record


class SampledToken(NamedTuple):
    """A token, and how it is said to have been drawn."""

    #: An index into `response_ids`.
    position: int
    id: int
    logprob: float
    temperature: float
    #: The tokens that a constraint left; empty for all.
    allowed: tuple[int, ...]


class Recomputed(NamedTuple):
    token: SampledToken
    #: The model's log-prob, at the token's temperature and under its constraint.
    expected: float
    #: The same at temperature 1 and with no constraint, which some servers report instead.
    raw: float

    @property
    def error(self) -> float:
        return abs(self.token.logprob - self.expected)


def recompute(model: Any, record: Record, tokens: Sequence[SampledToken]) -> list[Recomputed]:
    """Find the model's log-prob for each of `tokens`, which are in order of position.

    It is one plain pass over the whole episode: no cache, no batch, and no code of any policy.
    """
    import torch

    offset = len(record.prompt_ids)
    context = record.prompt_ids + record.response_ids[: tokens[-1].position]
    with torch.inference_mode():
        fed = torch.tensor([context], device=model.device)
        before = torch.tensor([offset + token.position - 1 for token in tokens], device=model.device)
        rows = model(fed, use_cache=False, logits_to_keep=before).logits[0]
        if len(rows) != len(before):  # the model ignored `logits_to_keep`
            rows = rows[before]
    return [_read(token, row.float()) for token, row in zip(tokens, rows, strict=True)]


def _read(token: SampledToken, logits: Any) -> Recomputed:
    tempered = logits / token.temperature
    candidates = tempered[list(token.allowed)] if token.allowed else tempered
    expected = tempered[token.id] - candidates.logsumexp(-1)
    return Recomputed(token, float(expected), raw=float(logits.log_softmax(-1)[token.id]))
