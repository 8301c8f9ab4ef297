"""The methods of GRPOTrainer that episodes change."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

from rollgym.errors import InputError
from rollgym.trainers.outcome import step_metrics
from rollgym.trainers.trl.roles import TokenAdvantages
from rollgym.trainers.trl.rows import SpansByRow, SplitBatch

_SCORING_METHOD = "_get_per_token_logps_and_entropies"


class Episodes(Protocol):
    """What the trainer needs to know of a batch of episodes."""

    #: Those of this process's rows that have several sequences.
    spans: SpansByRow
    #: Set by `take_rewards`, if the rows hold several roles.
    token_advantages: TokenAdvantages | None

    @property
    def left_out(self) -> list[bool]:
        """For each row of all processes, whether it failed or was masked."""

    def take_rewards(self, rewards: Sequence[float | None]) -> list[dict[str, Any]]:
        """Hear what each row of all processes is trained on. Returns their statistics."""


def extend(trainer: Any, *, may_restart: bool) -> None:
    """Give the trainer a subclass of its own class, which may be a user's subclass of GRPOTrainer."""
    if may_restart and not hasattr(trainer, _SCORING_METHOD):
        raise InputError(
            "this environment's episodes may have several sequences, which this version of TRL gives "
            "no way to score apart; install trl 1.16"
        )
    # One for each of its modes, since an evaluation may come while a training batch is still in use.
    trainer.rollgym_batches, trainer.rollgym_unlogged = {}, {"train": [], "eval": []}
    trainer.__class__ = _subclass(trainer.__class__)


@cache
def _subclass(base: Any) -> type:
    class EpisodeTrainer(base):  # type: ignore[misc]
        rollgym_batches: dict[str, Episodes]
        rollgym_unlogged: dict[str, list[dict[str, Any]]]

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
            episodes = self.rollgym_batches.get(self._rollgym_mode)
            known = episodes and episodes.spans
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
            episodes = self.rollgym_batches[self._rollgym_mode]
            rewards[episodes.left_out] = math.nan
            totals = (rewards * self.reward_weights.to(rewards.device)).nansum(dim=1).tolist()
            unscored = rewards.isnan().all(dim=1).tolist()
            trained = [None if is_nan else total for total, is_nan in zip(totals, unscored, strict=True)]
            self.rollgym_unlogged[self._rollgym_mode] += episodes.take_rewards(trained)
            return rewards

        def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
            """Gives each role's tokens that role's advantage."""
            if by_token := self.rollgym_batches[self._rollgym_mode].token_advantages:
                inputs = {**inputs, "advantages": by_token.of(inputs)}
            return super().compute_loss(model, inputs, *others, **options)

        def log(self, *arguments: Any, **options: Any) -> None:
            """Logs means over episodes. TRL's mean of batch means is off where batches differ in make-up."""
            mode = self._rollgym_mode
            episodes, self.rollgym_unlogged[mode] = self.rollgym_unlogged[mode], []
            for name, value in step_metrics(episodes).items():
                self._metrics[mode][name] = [value]
            super().log(*arguments, **options)

        @property
        def _rollgym_mode(self) -> str:
            return "train" if self.model.training else "eval"

    EpisodeTrainer.__name__ = base.__name__  # TRL writes it into model cards and errors
    return EpisodeTrainer
