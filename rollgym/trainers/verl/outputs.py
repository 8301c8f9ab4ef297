"""Turns an episode into the rows that verl trains on."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from rollgym.core.records import MAIN_ROLE
from rollgym.rollout.segments import MID_TURN, PolicySegment, Segment
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.spending import spending_of
from rollgym.trainers.outcome import Tokens, statistics_of, tokens_of

#: Ours, in the `extra_fields` of an episode's last row.
KEY = "rollgym"
#: In the `extra_fields` of a row whose episode has roles: its role, and what that is trained on.
ROLE, ROLE_REWARD = "rollgym_role", "rollgym_role_reward"
#: These estimators read only the sum of a row's scores. They get it whole, since parts that are rounded
#: to float32 could add up differently in episodes with the same reward, and pass for an advantage.
_SUMMING = (
    *("rollgym_grpo", "grpo_passk", "gdpo", "gpg", "opo"),
    *("rloo", "rloo_vectorized", "reinforce_plus_plus_baseline"),
)
SPLIT, STEP, SAMPLE = "rollgym_split", "rollgym_step", "rollgym_sample"
#: The split of a row that verl adds for its own ends, such as to fill a worker's share of a validation.
SPARE = "spare"


class TrainingPosition(NamedTuple):
    """Where in training an episode belongs. verl does not tell a loop, so our managers add it to the rows."""

    split: str
    step: int
    sample: int
    #: Whether the worker is V1's.
    v1: bool

    @property
    def weight_version(self) -> int:
        """That of the weights which were being served when the episode began."""
        return max(0, self.step - (self.split == "train"))


def position_of(row: Mapping[str, Any]) -> TrainingPosition:
    v1 = "session_id" in row
    step, sample = (row["global_steps"], row["session_id"]) if v1 else (row[STEP], row[SAMPLE])
    return TrainingPosition(str(row[SPLIT]), int(step), int(sample), v1)


def statistics_for(episode: Trajectory, group: str, estimator: str) -> dict[str, Any]:
    """What our managers need to know of an episode."""
    return statistics_of(episode, group) | {
        "failure": episode.reason if episode.status == "failed" else None,
        "trained": episode.status != "failed" and any(any(each.loss_mask) for each in episode.sequences),
        "turn_scores": [] if estimator in _SUMMING else _turn_scores(episode),
    }


def reward_info(episode: Trajectory, names: Sequence[str]) -> dict[str, float | None]:
    """What verl reports in validation. It leaves a None out of its means."""
    failed = episode.reward is None
    return {name: episode.metrics.get(name) for name in names} | {
        "truncated": None if failed else float(episode.status == "truncated"),
        "score": episode.reward,
        "failed": float(failed),
    }


def outputs_of(
    episode: Trajectory,
    statistics: Mapping[str, Any],
    info: Mapping[str, Any],
    *,
    filler: int,
    version: int,
    blank_experts: Any,
    training: bool,
) -> list[Any]:
    """A row for each sequence that has a token to train, or else one masked row.

    `version` stands for the weights' in an episode that sampled nothing.
    """
    outputs, spending = [], spending_of(episode)
    for tokens, segments, role in _sequences(episode, filler):
        turns = _sampled(segments)
        versions = [number for turn in turns for number in turn.meta.get("steps", ())] or [version]
        experts = turns[-1].meta.get("routed_experts") if turns else None
        length = len(tokens.prompt) + len(tokens.response)
        output = _output_class()(
            prompt_ids=tokens.prompt,
            response_ids=tokens.response,
            response_mask=tokens.mask,
            response_logprobs=tokens.logprobs,
            # With routing replay every row needs the field, a masked one too.
            routed_experts=blank_experts if experts is None else experts[: length - 1],
            reward_score=episode.reward or 0.0,
            num_turns=len(episode.all_segments) + 1,
            # verl finds the slowest episode by the sum of these three, so they cover all of its time.
            metrics={
                "generate_sequences": spending.generating_seconds,
                "tool_calls": spending.environment_seconds,
                "compute_score": spending.grading_seconds,
                "num_preempted": sum(turn.meta.get("num_preempted") or 0 for turn in turns),
            },
            extra_fields={
                "reward_extra_info": dict(info),
                "min_global_steps": min(versions),
                "max_global_steps": max(versions),
            },
        )
        if training and "roles" in statistics:
            output.extra_fields |= {ROLE: role, ROLE_REWARD: episode.reward_of(role) or 0.0}
        outputs.append(output)
    outputs[-1].extra_fields[KEY] = statistics
    return outputs


def move_turn_scores(scores: Any, last: int, statistics: Mapping[str, Any] | None) -> None:
    """Move each turn's reward from the `last` token of a row's `scores` to that turn's own last token."""
    for position, score in statistics["turn_scores"] if statistics else ():
        scores[position] += score
        scores[last] -= score


def _sequences(episode: Trajectory, filler: int) -> list[tuple[Tokens, Sequence[Segment], str]]:
    if episode.status == "failed":
        return [(tokens_of(episode, filler), (), MAIN_ROLE)]
    trained = [sequence for sequence in episode.sequences if any(sequence.loss_mask)]
    if not trained:
        return [(tokens_of(episode, filler), episode.segments, episode.role)]
    return [
        (Tokens(each.prompt_ids, each.response_ids, each.loss_mask, each.logprobs), each.segments, each.role)
        for each in trained
    ]


def _sampled(segments: Sequence[Segment]) -> list[PolicySegment]:
    return [segment for segment in segments if segment.origin == "policy"]


def _turn_scores(episode: Trajectory) -> list[tuple[int, float]]:
    """The position of each paid turn's last token, and its reward."""
    ends = accumulate(len(segment.ids) for segment in episode.segments)
    last_tokens = [
        end - 1
        for end, segment in zip(ends, episode.segments, strict=True)
        if segment.origin == "policy" and segment.finish not in MID_TURN
    ]
    return [(at, reward) for at, reward in zip(last_tokens, episode.turn_rewards, strict=False) if reward]


@cache
def _output_class() -> Any:
    """Made on demand, since `compute_score` is imported where verl is not installed."""
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    class Output(AgentLoopOutput):  # type: ignore[misc]
        def as_dict(self) -> dict[str, Any]:
            """What the V1 worker stores."""
            fields: dict[str, Any] = super().as_dict()
            if ROLE_REWARD in self.extra_fields:  # the worker has given every row the last one's reward
                fields["rm_scores"][-1] = self.extra_fields[ROLE_REWARD]
            move_turn_scores(fields["rm_scores"], -1, self.extra_fields.get(KEY))
            return fields

    return Output
