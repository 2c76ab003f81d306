"""How much more memory this process may take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# Kept free: for small frames, the other processes' growth, and cached files that are running code.
RESERVE_BYTES = 32 << 20


class _Hierarchy(NamedTuple):
    """Where one version of control groups keeps its figures."""

    mount: str
    limit_files: tuple[str, ...]
    usage_file: str
    cache_keys: tuple[str, ...]


# By the controllers that /proc/self/cgroup lists, which for version 2 are none.
_HIERARCHIES = {
    "": _Hierarchy(
        "sys/fs/cgroup",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
    ),
    "memory": _Hierarchy(
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
# Version 1 writes "no limit" as a number just under 2**63.
_UNLIMITED_BYTES = 1 << 62


def available_bytes() -> int:
    free_bytes, allowed = int(psutil.virtual_memory().available), allowance_bytes()
    return free_bytes if allowed is None else min(free_bytes, allowed)


def allowance_bytes(root: Path = Path("/")) -> int | None:
    """What is left under the limit of a container or of systemd's `MemoryMax=`, if there is one."""
    try:
        return min(_allowances(root), default=None)
    except (OSError, ValueError, KeyError):
        return None


def _allowances(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if hierarchy := _HIERARCHIES.get(controllers):
            own = Path(name.lstrip("/"))
            # A parent's limit binds too, and a container may see its own group as the root.
            for group in (own, *own.parents):
                yield from _left_in(root / hierarchy.mount / group, hierarchy)


def _left_in(group: Path, hierarchy: _Hierarchy) -> Iterator[int]:
    for path in (group / name for name in hierarchy.limit_files):
        limit = path.read_text().strip() if path.exists() else "max"
        if limit != "max" and int(limit) < _UNLIMITED_BYTES:
            counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            # The kernel gives up cached files before it kills anything.
            cache_bytes = sum(int(counts[key]) for key in hierarchy.cache_keys)
            used_bytes = int((group / hierarchy.usage_file).read_text()) - cache_bytes
            yield max(0, int(limit) - used_bytes)
