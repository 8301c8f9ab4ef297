"""Where an agent finds the policy, and the roles in which it asks."""

import secrets
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from rollgym.core.records import MAIN_ROLE, BadReward, Reward
from rollgym.core.secrets.finding import HIDDEN
from rollgym.errors import InputError

_LONGEST_NAME = 80
_EPISODE_BYTES = 8
#: How the side requests of some programs begin: opencode's for a title, and Inspect's test of the account.
_SIDE_REQUESTS = ("You are a title generator. You output ONLY a thread title.", "Please say 'hello, world'")
_SIDE_ROLE = "side"
_declaring = threading.Lock()

#: What `solve` returns: one reward for all roles, or one for each.
Solved = Reward | float | Mapping[str, Reward | float]


class Roles:
    """One episode's roles and their keys. The keys all start with `episode`, and none gives another away."""

    def __init__(self) -> None:
        self.episode = f"rg-{secrets.token_hex(_EPISODE_BYTES)}"
        #: By name, whether each is trained, and its key.
        self.trained: dict[str, bool] = {}
        self.keys: dict[str, str] = {}
        self._by_opening: dict[str, str] = {}
        self.declare(MAIN_ROLE, trained=True)

    def declare(self, name: str, trained: bool, opening: str | None = None) -> str:
        """Add a role if it is new, and return its key."""
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise InputError(
                f"a role's name is a text of up to {_LONGEST_NAME} characters, not {name!r:.100}"
            )
        if opening is not None and not (isinstance(opening, str) and opening.strip()):
            raise InputError(
                f"a role's `opening` is the text that its requests begin with, not {opening!r:.60}"
            )
        with _declaring:
            if self.trained.get(name, trained) != trained:
                raise InputError(f"the role {name!r} is {'untrained' if trained else 'trained'} already")
            # New dictionaries, since a blocking agent declares on its own thread while requests are read.
            self.trained = self.trained | {name: bool(trained)}
            self.keys = {name: self.episode + secrets.token_hex(16)} | self.keys
            if opening:
                self._by_opening = self._by_opening | {opening: name}
            return self.keys[name]

    def of_key(self, key: str) -> str | None:
        return next((name for name, own in self.keys.items() if own == key), None)

    def of_request(self, role_of_key: str, model: str, first_text: str) -> str:
        """The role that a request's first text begins like, or that its model names, or else its key's."""
        for opening, name in self._by_opening.items():
            if first_text.startswith(opening):
                return name
        role = model if model != MAIN_ROLE and model in self.trained else role_of_key
        if self.trained[role] and first_text.startswith(_SIDE_REQUESTS):
            self.declare(_SIDE_ROLE, self.trained.get(_SIDE_ROLE, False))
            return _SIDE_ROLE
        return role

    def without_keys(self, text: str) -> str:
        for key in self.keys.values():
            text = text.replace(key, HIDDEN)
        return text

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
    """Where one episode's agent finds the policy."""

    #: The base URL for OpenAI's or Anthropic's client. It ends in `/v1`.
    url: str
    #: The API key, which stops working when `solve` returns.
    key: str = field(repr=False)
    #: The name of the endpoint's role. A request may give any other name that is no role's.
    model: str = MAIN_ROLE
    _roles: Roles = field(default_factory=Roles, repr=False, compare=False)

    def role(self, name: str, trained: bool = True, *, opening: str | None = None) -> "Endpoint":
        """The endpoint of a role, such as one player of a game, whose sequences are kept apart.

        A request has this role if it uses this endpoint's key, or any of the episode's with `name` as its
        model, or if its first message begins with `opening`.

        A role that is not `trained` uses none of the episode's turns and tokens, and the limits on tokens
        only cut each of its replies. Its sequences are stored last, with a mask of 0, and its turns are not
        among the episode's `actions`. A reward for it is only reported.
        """
        return replace(self, key=self._roles.declare(name, trained, opening), model=name)


def episode_of_key(key: str) -> str:
    return key[: len("rg-") + 2 * _EPISODE_BYTES]
