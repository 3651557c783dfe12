import pytest

from marin.evaluate.exports.loading import load_export
from tests.generate.serving.served import serving, write_chat_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def model(folder):
    return load_export(str(folder))


@pytest.fixture(scope="module")
def site(model):
    with serving(model) as site:
        yield site
