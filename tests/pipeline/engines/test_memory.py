"""Limits that a container or systemd sets, beside the board's own memory."""

import pytest

from placerd.pipeline.engines.memory import allowance_bytes
from tests.support.boards import put

SERVICE = "sys/fs/cgroup/system.slice/placerd.service"


def version_2(root, group, *, most="max", high="max", used=0, cached=0):
    put(root, f"{group}/memory.max", f"{most}\n")
    put(root, f"{group}/memory.high", f"{high}\n")
    put(root, f"{group}/memory.current", f"{used}\n")
    put(root, f"{group}/memory.stat", f"anon 1\nactive_file {cached}\ninactive_file {cached}\n")


@pytest.mark.parametrize(
    ("service", "parent", "expected"),
    [
        ({}, {}, None),
        ({"most": 1000, "used": 300}, {}, 700),
        ({"most": 1000, "used": 300, "cached": 50}, {}, 800),
        ({"most": 1000, "high": 600, "used": 300}, {}, 300),
        ({"high": 600, "used": 700}, {}, 0),
        ({"most": 1000, "used": 300}, {"most": 2000, "used": 1900}, 100),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(tmp_path, service, parent, expected):
    put(tmp_path, "proc/self/cgroup", "0::/system.slice/placerd.service\n")
    version_2(tmp_path, SERVICE, **service)
    version_2(tmp_path, "sys/fs/cgroup/system.slice", **parent)
    assert allowance_bytes(tmp_path) == expected


@pytest.mark.parametrize(("limit", "expected"), [(1000, 750), (9223372036854771712, None)])
def test_a_version_1_container_finds_its_group_at_the_root(tmp_path, limit, expected):
    put(tmp_path, "proc/self/cgroup", "4:memory:/docker/0f3a\n1:cpu,cpuacct:/docker/0f3a\n")
    group = "sys/fs/cgroup/memory"
    put(tmp_path, f"{group}/memory.limit_in_bytes", f"{limit}\n")
    put(tmp_path, f"{group}/memory.usage_in_bytes", "300\n")
    put(tmp_path, f"{group}/memory.stat", "total_active_file 20\ntotal_inactive_file 30\n")
    assert allowance_bytes(tmp_path) == expected


def test_a_kernel_without_control_groups_sets_no_limit(tmp_path):
    assert allowance_bytes(tmp_path) is None
