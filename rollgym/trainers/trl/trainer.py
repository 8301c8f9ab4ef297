"""The methods of GRPOTrainer that episodes change."""

import math
from functools import cache
from typing import Any

from rollgym.errors import InputError
from rollgym.trainers.outcome import step_metrics
from rollgym.trainers.trl.rows import SpansByRow, SplitBatch

_SCORING_METHOD = "_get_per_token_logps_and_entropies"


class Batches:
    """What the trainer needs to know of the episodes played, for each of its modes "train" and "eval"."""

    def __init__(self) -> None:
        # An evaluation may come while a training batch is still in use.
        self._spans: dict[str, SpansByRow] = {"train": {}, "eval": {}}
        self._unlogged: dict[str, list[dict[str, Any]]] = {"train": [], "eval": []}
        #: For each row of the newest batch, in all processes, whether it failed or was masked.
        self.left_out: list[bool] = []

    def add(self, mode: str, spans: SpansByRow, statistics: list[dict[str, Any]]) -> None:
        """Take a new batch: the spans of its rows with several sequences, and its episodes' statistics."""
        self._spans[mode] = spans
        self._unlogged[mode] += statistics
        self.left_out = [episode["left_out"] or episode["reward"] is None for episode in statistics]

    def spans(self, mode: str) -> SpansByRow:
        return self._spans[mode]

    def take_metrics(self, mode: str) -> dict[str, float]:
        episodes, self._unlogged[mode] = self._unlogged[mode], []
        return step_metrics(episodes)


def extend(trainer: Any, batches: Batches, *, may_restart: bool) -> None:
    """Give the trainer a subclass of its own class, which may be a user's subclass of GRPOTrainer."""
    if may_restart and not hasattr(trainer, _SCORING_METHOD):
        raise InputError(
            "this environment's episodes may have several sequences, which this version of TRL gives "
            "no way to score apart; install trl 1.16"
        )
    trainer.rollgym_batches = batches
    trainer.__class__ = _subclass(trainer.__class__)


@cache
def _subclass(base: Any) -> type:
    class EpisodeTrainer(base):  # type: ignore[misc]
        rollgym_batches: Batches

        def _get_per_token_logps_and_entropies(
            self,
            model: Any,
            input_ids: Any,
            attention_mask: Any,
            logits_to_keep: int,
            *others: Any,
            **options: Any,
        ) -> Any:
            """Scores each of a row's sequences after its own prompt, not after the sequences before it."""
            score = super()._get_per_token_logps_and_entropies
            known = self.rollgym_batches.spans(self._rollgym_mode)
            if not known:
                return score(model, input_ids, attention_mask, logits_to_keep, *others, **options)
            batch = SplitBatch(input_ids, attention_mask, logits_to_keep, known)
            logprobs, entropies, aux_loss = score(
                model, batch.ids, batch.attention, batch.width, *others, **options
            )
            return batch.as_rows(logprobs), None if entropies is None else batch.as_rows(entropies), aux_loss

        def _calculate_rewards(self, *arguments: Any, **options: Any) -> Any:
            """NaN keeps an episode out of the baseline, whatever a user's reward function gave for it."""
            rewards = super()._calculate_rewards(*arguments, **options)
            rewards[self.rollgym_batches.left_out] = math.nan
            return rewards

        def log(self, *arguments: Any, **options: Any) -> None:
            """Logs means over episodes. TRL's mean of batch means is off where batches differ in make-up."""
            mode = self._rollgym_mode
            for name, value in self.rollgym_batches.take_metrics(mode).items():
                self._metrics[mode][name] = [value]
            super().log(*arguments, **options)

        @property
        def _rollgym_mode(self) -> str:
            return "train" if self.model.training else "eval"

    EpisodeTrainer.__name__ = base.__name__  # TRL writes it into model cards and errors
    return EpisodeTrainer
