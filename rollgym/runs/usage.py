"""What an episode spent: turns, tokens and seconds."""

from rollgym.rollout.segments import MID_TURN
from rollgym.rollout.trajectory import Trajectory

CUT = "observation_tokens_cut"


def usage_of(episode: Trajectory) -> dict[str, float]:
    turns = [segment for segment in episode.all_segments if segment.origin == "policy"]
    observations = [segment for segment in episode.all_segments if segment.origin == "env"]
    usage: dict[str, float] = {
        "turns": sum(turn.finish not in MID_TURN and not turn.summary for turn in turns)
    }
    # A chat API gives no ids. It may count tokens, but does not tell an observation's from the rest.
    if not (turns and episode.is_text):
        usage["sampled_tokens"] = sum(len(turn.ids) for turn in turns)
        usage["observation_tokens"] = sum(len(observation.ids) for observation in observations)
        usage[CUT] = sum(observation.cut for observation in observations)
    usage["model_seconds"] = sum(turn.seconds for turn in turns)
    usage["tool_seconds"] = sum(observation.seconds for observation in observations)
    if counts := [turn.usage for turn in turns if turn.usage]:
        usage["sampled_tokens"] = sum(count.completion_tokens for count in counts)
        usage["prompt_tokens"] = sum(count.prompt_tokens for count in counts)
    return {name: float(value) for name, value in usage.items()}
