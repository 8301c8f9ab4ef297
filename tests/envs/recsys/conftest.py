import pytest

from tests.support.recsys import save_sid_model, sid_tokenizer, write_catalog


@pytest.fixture(scope="session")
def catalog(tmp_path_factory):
    return write_catalog(tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="session")
def tokenizer(catalog):
    return sid_tokenizer(catalog)


@pytest.fixture(scope="session")
def sid_model(tmp_path_factory, catalog):
    return save_sid_model(tmp_path_factory.mktemp("model"), catalog)
