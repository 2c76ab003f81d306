import pytest

from tests.support.models import tiny_cnn


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")
