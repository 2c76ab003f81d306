import pytest

from tests.compat import versions
from tests.support.models import tiny_cnn


@pytest.fixture(scope="session")
def old():
    return versions.release()


@pytest.fixture(scope="session")
def new():
    return versions.present()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")
