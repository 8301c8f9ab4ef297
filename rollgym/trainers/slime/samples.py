"""Writes an episode into a slime Sample, and reads an aborted one back out."""

import base64
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollgym.errors import ServerError
from rollgym.rollout.segments import PolicySegment
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.outcome import statistics_of, tokens_of

#: Ours, in `Sample.metadata`.
KEY = "rollgym"
_NEEDS_SLIMES_BUILDS = (
    "It needs slime's own builds of SGLang and its router; the stock router drops the request."
)


def saved_episode(sample: Any) -> Trajectory | None:
    saved = (sample.metadata or {}).get(KEY, {}).get("saved")
    if saved is None:
        return None
    episode = Trajectory.from_json(saved)
    # --mask-offpolicy-in-partial-rollout has zeroed the old tokens' mask.
    return episode if any(sample.loss_mask or ()) else episode.masked()


def fill(sample: Any, episode: Trajectory, args: Any, *, filler: int, group: str, evaluation: bool) -> None:
    """Every field is set anew, so a resumed, restarted or retried episode leaves nothing stale."""
    tokens = tokens_of(episode, filler)
    turns = [] if episode.status == "failed" else [s for s in episode.segments if s.origin == "policy"]
    sample.tokens = tokens.prompt + tokens.response
    sample.response, sample.response_length = episode.text if turns else "", len(tokens.response)
    sample.loss_mask, sample.rollout_log_probs = tokens.mask, tokens.logprobs
    sample.status = type(sample).Status(episode.status)
    sample.remove_sample = episode.status == "failed"
    sample.reward = _reward(episode, args, evaluation)
    sample.weight_versions = [span.version for turn in turns for span in turn.weight_versions]
    statistics = statistics_of(episode, group)
    sample.non_generation_time = statistics["values"]["tool_seconds"]
    if episode.status == "aborted":
        statistics["saved"] = _slimmed(episode).to_json()
    sample.metadata = {**(sample.metadata or {}), KEY: statistics}
    for name in ("prefix_cache_info", "spec_info")[
        : 1 + bool(getattr(args, "sglang_speculative_algorithm", None))
    ]:
        if hasattr(sample, name):
            setattr(sample, name, counters := type(getattr(sample, name))())
            for turn in turns:
                counters.add(turn.meta)
    if evaluation or episode.status == "aborted":
        return
    if getattr(args, "rollout_top_p", 1.0) != 1.0:
        ids, offsets = _top_p(episode) if turns else (np.zeros(0), np.zeros(2))
        sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = _tensor(ids), _tensor(offsets)
    if getattr(args, "use_rollout_routing_replay", False):
        shape = len(sample.tokens) - 1, args.num_layers, args.moe_router_topk
        # slime refuses a layer whose experts are all 0, even under a mask of 0.
        experts = _experts(turns[-1], shape) if turns else np.broadcast_to(np.arange(shape[2]), shape)
        sample.rollout_routed_experts = _tensor(experts)


def _reward(episode: Trajectory, args: Any, evaluation: bool) -> Any:
    if episode.status == "aborted":
        return None
    # slime needs a number even for a failed episode. The hooks keep it out of every mean.
    value = episode.reward or 0.0
    key = (evaluation and getattr(args, "eval_reward_key", None)) or getattr(args, "reward_key", None)
    if not key:
        return value
    return {key: value, getattr(args, "reward_key", None) or key: value, **episode.metrics}


def _slimmed(episode: Trajectory) -> Trajectory:
    """Each turn's routed experts cover the whole sequence, so only the last turn's are needed."""
    earlier = (
        replace(s, meta={k: v for k, v in s.meta.items() if k != "routed_experts"})
        if s.origin == "policy"
        else s
        for s in episode.segments[:-1]
    )
    return replace(episode, segments=(*earlier, *episode.segments[-1:]))


def _top_p(episode: Trajectory) -> tuple[Any, Any]:
    """Each token's nucleus, as ragged ids and offsets. An observation's tokens have empty ones."""
    nuclei, sizes = [], [np.zeros(1)]
    for segment in episode.segments:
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
