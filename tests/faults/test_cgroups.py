"""The limit that the other tests here rely on is a real one."""

import subprocess
import sys

import pytest

from tests.support.cgroups import MemoryCgroup

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("taken_mib", "kills"), [(16, 0), (128, 1)])
def test_a_process_is_killed_only_if_it_passes_the_limit(taken_mib, kills):
    with MemoryCgroup(64) as group:
        command = [*group.prefix, sys.executable, "-c", f"b'x' * ({taken_mib} << 20)"]
        assert subprocess.run(command, check=False).returncode == -9 * kills
        assert group.oom_kills == kills
    assert not group.path.exists()
