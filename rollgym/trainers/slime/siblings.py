"""The samples of an episode that may have several sequences."""

from typing import Any


class Siblings(list[Any]):
    """One sample for each sequence, in a list that also acts as the episode's one sample.

    slime accepts a list from a generate function, but its abort, its resume, its filters and its fully
    asynchronous rollout then use that list as a sample. So an attribute is read from the first sequence
    and set on all of them, and each of those sees an episode once.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or `copy` and `pickle` would take the sample's methods for the list's
            raise AttributeError(name)
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_mask" and not any(value):
            # As --mask-offpolicy-in-partial-rollout does. Each sequence has its own length.
            for sample in self:
                sample.loss_mask = [0] * sample.response_length
        elif name in _OF_ONE_SEQUENCE:
            raise AttributeError(f"each sequence has its own `{name}`, so set it on the samples in this list")
        else:
            for sample in self:
                setattr(sample, name, value)

    @property
    def index(self) -> Any:
        """The sample's number, by which slime sorts. It hides the list's method of that name."""
        return self[0].index


_OF_ONE_SEQUENCE = ("tokens", "response", "response_length", "loss_mask", "rollout_log_probs", "metadata")


def each_sample(episode: Any) -> list[Any]:
    """The samples of what `generate` returned, which is a sample or its siblings."""
    return episode if isinstance(episode, list) else [episode]
