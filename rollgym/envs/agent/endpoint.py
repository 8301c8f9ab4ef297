"""Where an agent finds the policy, and the roles in which it asks."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from rollgym.core.records import MAIN_ROLE, BadReward, Reward
from rollgym.errors import InputError

_LONGEST_NAME = 80
_declaring = threading.Lock()

#: What `solve` returns: one reward for all roles, or one for each.
Solved = Reward | float | Mapping[str, Reward | float]


class Roles:
    """One episode's roles. A role's key is the episode's, a dot, and the role's number."""

    def __init__(self) -> None:
        #: By name, whether each is trained.
        self.trained = {MAIN_ROLE: True}

    def declare(self, name: str, trained: bool) -> int:
        """Add a role if it is new, and return its number."""
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise InputError(
                f"a role's name is a text of up to {_LONGEST_NAME} characters, not {name!r:.100}"
            )
        with _declaring:
            if self.trained.get(name, trained) != trained:
                raise InputError(f"the role {name!r} is {'untrained' if trained else 'trained'} already")
            # A new dictionary, since a blocking agent declares on its own thread while requests are read.
            self.trained = self.trained | {name: bool(trained)}
            return list(self.trained).index(name)

    def of_request(self, number: str, model: str) -> str | None:
        """The role that a request's model names, or else its key. None if the key has no role's number."""
        of_key = next((name for at, name in enumerate(self.trained) if str(at) == (number or "0")), None)
        return model if of_key and model != MAIN_ROLE and model in self.trained else of_key

    def pay(self, given: Mapping[Any, Any], played: Collection[str]) -> tuple[Reward, dict[str, float]]:
        """The episode's reward, and each trained role's. `played` are the trained roles that took a turn."""
        if unknown := [name for name in given if name not in self.trained]:
            raise BadReward(
                f"solve returned a reward for {unknown[0]!r:.80}, but the roles are {', '.join(self.trained)}"
            )
        if unpaid := [name for name in played if name not in given]:
            raise BadReward(f"solve returned no reward for the role {unpaid[0]!r}, which took a turn")
        rewards = {role: paid if isinstance(paid, Reward) else Reward(paid) for role, paid in given.items()}
        trained = {role: reward.value for role, reward in rewards.items() if self.trained[role]}
        if not trained:
            raise BadReward("solve returned no reward for any trained role")
        metrics, notes = dict[str, float](), dict[str, str]()
        for role, reward in rewards.items():
            answer = {} if reward.answer is None else {"answer": reward.answer}
            metrics |= {
                f"{role}/{name}": one for name, one in (reward.metrics | {"reward": reward.value}).items()
            }
            notes |= {f"{role}/{name}": note for name, note in (answer | reward.notes).items()}
        return Reward(fmean(trained.values()), metrics, notes=notes), trained


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent finds the policy. `url` ends in `/v1`, and `key` dies with the episode.

    `model` is the name of the endpoint's role. A request may give any other name that is no role's.
    """

    url: str
    key: str = field(repr=False)
    model: str = MAIN_ROLE
    _roles: Roles = field(default_factory=Roles, repr=False, compare=False)

    def role(self, name: str, trained: bool = True) -> "Endpoint":
        """The endpoint of a role, such as one player of a game, whose sequences are kept apart.

        A request has this role if it uses this endpoint's key, or any of the episode's with `name` as its
        model. A role that is not `trained` is in no loss, and uses none of the episode's turns and tokens.
        """
        number = self._roles.declare(name, trained)
        return replace(self, key=f"{split_key(self.key)[0]}.{number}", model=name)


def split_key(key: str) -> tuple[str, str]:
    """The episode's own key, and the number of the role, which may be empty."""
    own, _, number = key.partition(".")
    return own, number
