"""Real memory limits for the processes of a test."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.system import unavailable
from tests.support.waiting import wait_for


class _Files(NamedTuple):
    """What one version of control groups calls things."""

    mount: str
    limit: str
    peak: str
    events: str


_VERSION_1 = _Files(
    "/sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.max_usage_in_bytes",
    "memory.oom_control",
)
_VERSION_2 = _Files("/sys/fs/cgroup", "memory.max", "memory.peak", "memory.events")


class MemoryCgroup:
    """A memory limit without swap, inside the control group that the tests run in.

    Enter it before the cluster, so that it outlives the daemons:

        with MemoryCgroup(512) as small, Cluster() as cluster:
            node = cluster.node("a", prefix=small.prefix)
            ...
            assert small.oom_kills == 0
    """

    def __init__(self, limit_mib):
        self._limit_bytes = limit_mib << 20

    def __enter__(self):
        if os.geteuid():
            unavailable("needs root, to make a memory cgroup")
        try:
            self._files, parent = _own_group()
            self.path = Path(tempfile.mkdtemp(prefix="placerd-test-", dir=parent))
        except OSError as error:
            unavailable(f"cannot make a memory cgroup: {error}")
        if not (self.path / self._files.limit).exists():
            self.path.rmdir()
            unavailable(f"{parent} does not hand the memory controller on to its children")
        self._set(self._files.limit, self._limit_bytes)
        # A kernel has only some of these, and none if it was built without swap.
        self._set("memory.memsw.limit_in_bytes", self._limit_bytes)
        self._set("memory.swappiness", 0)
        self._set("memory.swap.max", 0)
        return self

    def __exit__(self, *_):
        wait_for(self._remove, what=f"the processes in {self.path} to end")

    @property
    def prefix(self):
        """Goes before a command, to run it in the group."""
        return ("sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.path / "cgroup.procs"))

    @property
    def oom_kills(self):
        """How many processes the kernel has killed for lack of memory."""
        lines = (self.path / self._files.events).read_text().splitlines()
        return int(dict(map(str.split, lines))["oom_kill"])

    @property
    def peak_bytes(self):
        """The most that was in use at once, cached files included."""
        return int((self.path / self._files.peak).read_text())

    def _set(self, name, value):
        if (self.path / name).exists():
            (self.path / name).write_text(str(value))

    def _remove(self):
        with contextlib.suppress(OSError):
            self.path.rmdir()
        return not self.path.exists()


def _own_group():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {controllers: name.lstrip("/") for _, controllers, name in lines}
    if "memory" in groups:
        return _VERSION_1, Path(_VERSION_1.mount, groups["memory"])
    return _VERSION_2, Path(_VERSION_2.mount, groups.get("", ""))
