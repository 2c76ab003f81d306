import importlib.util
import os

# Otherwise importing ONNX Runtime starts an uploader.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The thread pools of NumPy and PyTorch spin while they wait, which starves the tests beside them.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The tests start hundreds of processes, and each would compile placerd anew.
os.environ["PYTHONDONTWRITEBYTECODE"] = ""

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster
from tests.support.system import unavailable

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=20_000
)
settings.load_profile("seeded")


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


def pytest_collection_modifyitems(items):
    """Start with the files that ask for more time, so that a parallel run does not end on one."""
    long_files = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
