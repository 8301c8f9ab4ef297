"""Tests that run verl's and slime's own code, in the environment that `make test-verl` makes."""

from importlib.util import find_spec

import pytest

from tests.real.conftest import sglang  # noqa: F401
from tests.trainers.conftest import close_players  # noqa: F401

collect_ignore_glob = [] if find_spec("verl") else ["test_*.py"]


@pytest.fixture(scope="session")
def taught_model(tmp_path_factory):
    """The folder of a tiny model that can play search-r1, code and math."""
    from tests.installed.verl_cpu.model import save_model

    return save_model(tmp_path_factory.mktemp("taught"))
