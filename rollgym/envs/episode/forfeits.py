"""The grade of an episode that leaves nothing to grade."""

from rollgym.errors import InputError


class EscapedPenalty(InputError):
    """An environment pays more for giving up than for trying. It stops a run, whatever `on_error` says."""


class Forfeits:
    """Watches an environment that sets no `forfeit_reward`, since 0 is right only if no grade is lower."""

    def __init__(self) -> None:
        self._zero_was_paid = False
        self._lowest = 0.0

    def check(self, env_name: str, grade: float, *, forfeited: bool) -> None:
        if not forfeited:
            self._lowest = min(self._lowest, grade)
        elif grade == 0:
            self._zero_was_paid = True
        if self._zero_was_paid and self._lowest < 0:
            raise EscapedPenalty(
                f"{env_name} has graded an episode {self._lowest:g}, while one with no answer to grade earns "
                f"0, so the model would learn to give up. Set `forfeit_reward` on the class to the lowest "
                "grade that it can give. `rollgym regrade` then mends the episodes that a run has stored."
            )
