"""A board's tree behind FUSE, whose cpufreq files behave as the kernel's do.

    python -m tests.support.fuse_sysfs TREE MOUNTPOINT [--kernel old|new] [--delay-s S]

Everything else passes through to TREE, so a test sets the scene there: a temperature, a cooling
device's `cur_state`, or an empty `affected_cpus` for a policy whose CPUs are offline. Owners and
modes are TREE's too. Each write to a limit, and its fate, is appended to TREE/writes.log.

Both kernels clamp a limit, round it to the table, refuse what is not an integer, and show the
limit in effect, cooling included. The old one (4.9) refuses a floor above the ceiling. The new one
(5.4 on) takes it, lets the ceiling win, and applies every write late.
"""

import argparse
import contextlib
import errno
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support.waiting import wait_for

KERNELS = ("old", "new")

_POLICY_FILE = re.compile(r"(.*/cpufreq/policy\d+)/(\w+)")
_LIMITS = ("scaling_min_freq", "scaling_max_freq")


class _Policy:
    def __init__(self, tree, folder, kernel, delay_s):
        self._tree, self._folder, self._old = tree, folder, kernel == "old"
        self._delay_s = 0 if self._old else delay_s
        self._range = (self._int("cpuinfo_min_freq"), self._int("cpuinfo_max_freq"))
        table = folder / "scaling_available_frequencies"
        self._table = sorted(map(int, table.read_text().split())) if table.exists() else []
        self._requests = [(0.0, *map(self._int, _LIMITS))]

    @property
    def offline(self):
        return not (self._folder / "affected_cpus").read_text().strip()

    def read(self, name):
        _, floor, ceiling = [r for r in self._requests if r[0] <= time.monotonic()][-1]
        ceiling = self._round(min(ceiling, self._cooling_cap()), up=False)
        floor = min(self._round(floor, up=True), ceiling)
        current = min(max(self._int("scaling_cur_freq"), floor), ceiling)
        return {_LIMITS[0]: floor, _LIMITS[1]: ceiling, "scaling_cur_freq": current}[name]

    def write(self, name, text):
        if self.offline:
            return errno.EBUSY
        if not re.fullmatch(r"\d+\n?", text):
            return errno.EINVAL
        _, floor, ceiling = self._requests[-1]
        floor, ceiling = (int(text), ceiling) if name == _LIMITS[0] else (floor, int(text))
        if self._old and floor > ceiling:
            return errno.EINVAL
        self._requests.append((time.monotonic() + self._delay_s, floor, ceiling))
        return 0

    def _round(self, khz, *, up):
        khz = min(max(khz, self._range[0]), self._range[1])
        if up:
            return min((level for level in self._table if level >= khz), default=khz)
        return max((level for level in self._table if level <= khz), default=khz)

    def _cooling_cap(self):
        kind = f"cpufreq-cpu{self._folder.name.removeprefix('policy')}"
        for device in self._tree.glob("sys/class/thermal/cooling_device*"):
            if (device / "type").read_text().strip() == kind:
                return self._table[-1 - int((device / "cur_state").read_text())]
        return self._range[1]

    def _int(self, name):
        return int((self._folder / name).read_text())


class _Sysfs:
    """The operations that mfusepy calls. An OSError becomes the caller's errno."""

    use_ns = True

    def __init__(self, tree, kernel, delay_s):
        self._tree = tree
        self._policies = {
            f"/{folder.relative_to(tree)}": _Policy(tree, folder, kernel, delay_s)
            for folder in tree.glob("sys/devices/system/cpu/cpufreq/policy*")
        }

    def getattr(self, path, fh=None):
        status = self._real(path).lstat()
        names = ("st_mode", "st_nlink", "st_uid", "st_gid")
        return {name: getattr(status, name) for name in names} | {"st_size": 4096}

    def readdir(self, path, fh):
        return [".", "..", *(entry.name for entry in self._real(path).iterdir())]

    def readlink(self, path):
        return str(self._real(path).readlink())

    def chmod(self, path, mode):
        self._real(path).chmod(mode)
        return 0

    def chown(self, path, uid, gid):
        os.chown(self._real(path), uid, gid)
        return 0

    def truncate(self, path, length, fh=None):
        return 0

    def read(self, path, size, offset, fh):
        policy, name = self._policy_of(path)
        if policy and policy.offline:
            raise OSError(errno.EBUSY, path)
        if name in (*_LIMITS, "scaling_cur_freq"):
            content = f"{policy.read(name)}\n".encode()
        elif not (content := self._real(path).read_bytes()):
            raise OSError(errno.ENODATA, path)
        return content[offset : offset + size]

    def write(self, path, data, offset, fh):
        policy, name = self._policy_of(path)
        text = data.decode(errors="replace")
        refusal = policy.write(name, text) if name in _LIMITS else errno.EINVAL
        with (self._tree / "writes.log").open("a") as log:
            fate = errno.errorcode.get(refusal, "ok")
            print(Path(path).parent.name, Path(path).name, text.strip(), fate, file=log)
        if refusal:
            raise OSError(refusal, path)
        return len(data)

    def _policy_of(self, path):
        match = _POLICY_FILE.fullmatch(path)
        return (self._policies[match[1]], match[2]) if match else (None, None)

    def _real(self, path):
        return self._tree / path.lstrip("/")


def writes(tree):
    """Each write so far, as (policy, file, value, "ok" or the errno's name)."""
    log = Path(tree, "writes.log")
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


@contextlib.contextmanager
def mounted(tree, mountpoint, *, kernel="new", delay_s=0.05):
    """Serve `tree` at `mountpoint` from another process."""
    # Here, because it loads pytest, which would take most of that process's start.
    from tests.support.system import require_program, unavailable

    fusermount = require_program("fusermount3", package="fuse3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        unavailable("needs /dev/fuse")
    Path(mountpoint).mkdir(parents=True, exist_ok=True)
    arguments = [tree, mountpoint, "--kernel", kernel, "--delay-s", delay_s]
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as server:
        try:
            wait_for(lambda: os.path.ismount(mountpoint) or server.poll() is not None)
            if server.poll() is not None:
                unavailable("needs permission to mount FUSE")
            yield Path(mountpoint)
        finally:
            subprocess.run([fusermount, "-uzq", str(mountpoint)], check=False)
            server.kill()


def main():
    import mfusepy

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tree", type=Path)
    parser.add_argument("mountpoint")
    parser.add_argument("--kernel", choices=KERNELS, default="new")
    parser.add_argument("--delay-s", type=float, default=0.05)
    options = parser.parse_args()
    mfusepy.FUSE(
        _Sysfs(options.tree.resolve(), options.kernel, options.delay_s),
        options.mountpoint,
        foreground=True,
        nothreads=True,
        direct_io=True,
        default_permissions=True,
        allow_other=os.geteuid() == 0,
        attr_timeout=0,
        negative_timeout=0,
    )


if __name__ == "__main__":
    main()
