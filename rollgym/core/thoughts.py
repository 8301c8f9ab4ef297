"""Follows whether a model's thought is open."""

from rollgym.core.records import Markup, Observation

OPEN, CLOSE = "<think>", "</think>"


def ends_in_thought(text: str, began_inside: bool) -> bool:
    """Whether a thought is open after this text of the policy's."""
    _, closed, after = text.rpartition(CLOSE)
    return OPEN in after or (began_inside and not closed)


def stays_in_thought(observation: Observation) -> bool:
    """Whether an open thought goes on after this observation.

    Messages end the turn, and the thought with it. A tool's output between markup closes nothing.
    """
    if observation.messages:
        return False
    markup = [span.text for span in observation.spans if isinstance(span, Markup)]
    return not any(CLOSE in text for text in markup or [observation.text])
