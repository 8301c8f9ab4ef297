import pytest

from rollgym.sandboxes.leases import Leases
from tests.support.task_folders import BASE, left_behind, podman


@pytest.fixture(scope="session", autouse=True)
def base_image():
    assert podman("images", "--quiet", BASE), f"{BASE} is missing; run `make test-containers`"


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The names of the containers that this process starts. None may outlast the test."""
    names, take = [], Leases.take

    def noting(leases, name):
        names.extend([name] if name.startswith("rollgym-") else [])
        return take(leases, name)

    monkeypatch.setattr(Leases, "take", noting)
    yield names
    assert not set(names) & set(podman("ps", "--all", "--format", "{{.Names}}"))


@pytest.fixture
def nothing_is_left():
    """On the whole machine, so a test that uses this must run alone."""
    before = left_behind()
    yield
    assert left_behind() <= before
