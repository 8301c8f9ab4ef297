import os
import shutil
from functools import cache

import pytest
import typer.main
from hypothesis import HealthCheck, settings

from rollgym.core.secrets import hiding
from rollgym.policies.tokenizer import Tokenizer
from tests.support import SMOL, vocabularies
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang, searcher
from tests.support.task_folders import BASE, podman

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The test models are too small to gain from threads, and lose badly to them on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ROLLGYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("ROLLGYM_API_KEY", None)


@pytest.fixture(autouse=True)
def no_secret_of_another_test(monkeypatch):
    monkeypatch.setattr(hiding, "_known", hiding._Known())


@pytest.fixture(scope="session")
def smol():
    return Tokenizer.load(SMOL)


@pytest.fixture(scope="session")
def qwen():
    return Tokenizer(vocabularies.qwen())


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random Llama, with a byte for each token."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def servers(smol):
    with serve(FakeSGLang(smol, searcher(smol))) as model, serve(FakeRetriever()) as retriever:
        yield model, retriever


# Typer builds the parser anew for each call, which takes longer than most of the tests' commands.
_parser_of = cache(typer.main.get_command)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process, and returns (status, stdout, stderr)."""
    from rollgym.cli import main

    monkeypatch.setattr(typer.main, "get_command", _parser_of)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def base_image():
    if not (shutil.which("podman") and podman("images", "--quiet", BASE)):
        pytest.skip("needs podman and `make test-base-image`")
