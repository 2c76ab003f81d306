import pytest

from tests.support.boards import make_board
from tests.support.fuse_sysfs import KERNELS, mounted


@pytest.fixture
def pi4(tmp_path):
    return make_board("pi4b", tmp_path / "root")


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture
def mount(kernel, tmp_path):
    """Mounts a tree under each generation of kernel in turn."""
    return lambda tree: mounted(tree, tmp_path / "mount", kernel=kernel)
