"""Writes an episode into slime's samples, and reads an aborted one back out."""

import base64
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollgym.core.records import MAIN_ROLE
from rollgym.errors import ServerError
from rollgym.rollout.segments import EpisodeSequence, PolicySegment, Segment
from rollgym.rollout.trajectory import Trajectory, with_turns
from rollgym.runs.spending import spending_of
from rollgym.trainers.outcome import Tokens, statistics_of, tokens_of

#: Ours, in `Sample.metadata`.
KEY = "rollgym"
#: The keys that a sample's metadata gains while it is played.
ADDED_METADATA = (KEY, "start_rollout_id")
_AWAITS_GROUP = "awaits_group"
_NEEDS_SLIMES_BUILDS = (
    "It needs slime's own builds of SGLang and its router; the stock router drops the request."
)


def saved_episode(sample: Any) -> Trajectory | None:
    saved = _ours(sample).get("saved")
    if saved is None:
        return None
    episode = Trajectory.from_json(saved)
    # --mask-offpolicy-in-partial-rollout has zeroed the old tokens' mask.
    return episode if any(sample.loss_mask or ()) else episode.masked()


def is_failed(sample: Any) -> bool:
    return bool(sample.status.value == "failed")


def is_left_out(sample: Any) -> bool:
    """Whether its episode failed, was masked, or ended before any trained role's turn."""
    return is_failed(sample) or bool(_ours(sample).get("left_out")) or _ours(sample).get("roles") == {}


def is_later_sequence(sample: Any) -> bool:
    """Whether another sample of the batch already stands for its episode."""
    return bool(_ours(sample).get("sequence"))


def role_of(sample: Any) -> str:
    return str(_ours(sample).get("role", MAIN_ROLE))


def awaits_group(sample: Any) -> bool:
    """Whether its reward has yet to go through a group shape."""
    return bool(_ours(sample).get(_AWAITS_GROUP))


def mark_awaiting_group(samples: Sequence[Any]) -> None:
    for sample in samples:
        _ours(sample)[_AWAITS_GROUP] = True


def fill(
    sample: Any, episode: Trajectory, args: Any, *, filler: int, group: str, evaluation: bool
) -> list[Any]:
    """Write the episode into `sample`, and its later sequences into copies. Returns them all.

    Every field is set anew, so a resumed, restarted or retried episode leaves nothing stale.
    """
    sequences = _sequences(episode, evaluation)
    if len(sequences) > 1:
        sample.rollout_id = sample.index  # by which slime's loss knows the samples of one episode
    siblings = [sample, *(copy.copy(sample) for _ in sequences[1:])]
    is_trained = not evaluation and episode.status != "aborted"
    for sibling, sequence in zip(siblings, sequences, strict=False):
        _fill_sequence(sibling, _tokens(sequence), sequence.segments, args, is_trained)
    if not sequences:
        segments = episode.segments if episode.status == "aborted" else ()
        _fill_sequence(sample, tokens_of(episode, filler), segments, args, is_trained)
    fill_outcome(siblings, episode, args, group=group, evaluation=evaluation)
    return siblings


def fill_outcome(
    samples: Sequence[Any], episode: Trajectory, args: Any, *, group: str, evaluation: bool
) -> None:
    """Write the episode's status and rewards into the samples that hold its tokens."""
    statistics: dict[str, Any] = statistics_of(episode, group) | {"source": episode.source}
    if episode.status == "aborted":
        statistics["saved"] = _slimmed(episode).to_json()
    roles = [sequence.role for sequence in _sequences(episode, evaluation)]
    spending = spending_of(episode)
    for number, sample in enumerate(samples):
        role = roles[number] if roles else MAIN_ROLE
        sample.status = type(sample).Status(episode.status)
        sample.remove_sample = episode.status == "failed" or episode.left_out
        if sample.remove_sample:
            sample.loss_mask = [0] * sample.response_length
        sample.reward = _reward(
            episode, episode.reward if evaluation else episode.reward_of(role), args, evaluation
        )
        sample.non_generation_time = spending.environment_seconds + spending.grading_seconds
        place = {"sequence": number, "role": role} if number or role != MAIN_ROLE else {}
        sample.metadata = {**(sample.metadata or {}), KEY: statistics | place}


def _sequences(episode: Trajectory, evaluation: bool) -> list[EpisodeSequence]:
    """Those that get a sample. slime's filters read the first, so that is always of the same role."""
    if episode.reward is None:
        return []
    if evaluation:
        return episode.trained_sequences[-1:]  # slime's means would count the episode once for each sample
    return sorted(episode.trained_sequences, key=lambda sequence: sequence.role)


def _ours(sample: Any) -> dict[str, Any]:
    ours: dict[str, Any] = (sample.metadata or {}).get(KEY, {})
    return ours


def _tokens(sequence: EpisodeSequence) -> Tokens:
    return Tokens(sequence.prompt_ids, sequence.response_ids, sequence.loss_mask, sequence.logprobs)


def _fill_sequence(
    sample: Any, tokens: Tokens, segments: Sequence[Segment], args: Any, is_trained: bool
) -> None:
    turns = [segment for segment in segments if segment.origin == "policy"]
    sample.tokens = tokens.prompt + tokens.response
    sample.response = "".join(segment.text for segment in segments)
    sample.response_length = len(tokens.response)
    sample.loss_mask, sample.rollout_log_probs = tokens.mask, tokens.logprobs
    sample.weight_versions = [span.version for turn in turns for span in turn.weight_versions]
    _count(sample, "prefix_cache_info", turns)
    if getattr(args, "sglang_speculative_algorithm", None):
        _count(sample, "spec_info", turns)
    if not is_trained:
        return
    if getattr(args, "rollout_top_p", 1.0) != 1.0:
        ids, offsets = _top_p(segments) if turns else (np.zeros(0), np.zeros(2))
        sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = _tensor(ids), _tensor(offsets)
    if getattr(args, "use_rollout_routing_replay", False):
        shape = len(sample.tokens) - 1, args.num_layers, args.moe_router_topk
        # slime refuses a layer whose experts are all 0, even under a mask of 0.
        experts = _experts(turns[-1], shape) if turns else np.broadcast_to(np.arange(shape[2]), shape)
        sample.rollout_routed_experts = _tensor(experts)


def _count(sample: Any, name: str, turns: Sequence[PolicySegment]) -> None:
    """Replace one of the sample's counters of what the server reported."""
    if not hasattr(sample, name):
        return
    counters = type(getattr(sample, name))()
    for turn in turns:
        counters.add(turn.meta)
    setattr(sample, name, counters)


def _reward(episode: Trajectory, reward: float | None, args: Any, evaluation: bool) -> Any:
    if episode.status == "aborted":
        return None
    # slime needs a number even for a failed episode. The hooks keep it out of every mean.
    value = reward or 0.0
    keys = [getattr(args, "reward_key", None), getattr(args, "eval_reward_key", None) if evaluation else None]
    if not any(keys):
        return value
    rewards: dict[str, float | None] = {}
    if category := getattr(args, "log_reward_category", None):
        rewards[category] = None  # a failed episode has no metrics, and a mix's routes have different ones
    return rewards | {key: value for key in keys if key} | episode.metrics


def _slimmed(episode: Trajectory) -> Trajectory:
    """Each turn's routed experts cover the whole sequence, so only each sequence's last turn's are needed."""
    last_turns = [sequence.segments[-1] for sequence in episode.sequences if sequence.segments]

    def slim(turn: PolicySegment) -> PolicySegment:
        if any(turn is last for last in last_turns):
            return turn
        return replace(turn, meta={key: value for key, value in turn.meta.items() if key != "routed_experts"})

    return with_turns(episode, slim)


def _top_p(segments: Sequence[Segment]) -> tuple[Any, Any]:
    """Each token's nucleus, as ragged ids and offsets. An observation's tokens have empty ones."""
    nuclei, sizes = [], [np.zeros(1)]
    for segment in segments:
        count = len(segment.ids)
        if segment.origin == "env":
            sizes.append(np.zeros(count))
            continue
        ids = _array(segment, "top_p_token_ids", "top_p_kept_token_ids")
        offsets = _array(segment, "top_p_token_offsets", "top_p_kept_token_offsets")
        if ids is None or offsets is None or len(offsets) <= count:
            raise ServerError(
                f"--rollout-top-p is not 1, but a reply lacks its top-p data. {_NEEDS_SLIMES_BUILDS}"
            )
        nuclei.append(ids[: offsets[count]])
        sizes.append(np.diff(offsets[: count + 1]))
    return np.concatenate(nuclei), np.concatenate(sizes).cumsum()


def _experts(last: PolicySegment, shape: tuple[int, int, int]) -> Any:
    flat = _array(last, "routed_experts")
    rows, row = shape[0], shape[1] * shape[2]
    if flat is None or len(flat) % row or len(flat) < rows * row:
        found = "none" if flat is None else f"{len(flat)} numbers"
        raise ServerError(
            f"routing replay needs experts of shape {shape}, but got {found}. {_NEEDS_SLIMES_BUILDS}"
        )
    return flat[: rows * row].reshape(shape)  # rows beyond these are for tokens after the stop tag


def _array(segment: PolicySegment, *names: str) -> Any:
    value = next((segment.meta[name] for name in names if segment.meta.get(name) is not None), None)
    if isinstance(value, str):
        return np.frombuffer(base64.b64decode(value), np.int32)
    return None if value is None else np.ravel(value)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(np.array(array, dtype=np.int32))
