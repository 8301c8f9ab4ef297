import pytest

from tests.real.processes import SERVER, Process


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    with Process(SERVER, tmp_path_factory.mktemp("sglang") / "server.log") as server:
        yield server
