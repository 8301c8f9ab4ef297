"""Tests that run verl's and slime's own code, in the environment that `make test-verl` makes."""

from importlib.util import find_spec

from tests.real.conftest import sglang  # noqa: F401
from tests.trainers.conftest import close_players  # noqa: F401

collect_ignore_glob = [] if find_spec("verl") else ["test_*.py"]
