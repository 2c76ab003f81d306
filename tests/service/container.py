"""A throwaway Debian with a real systemd as PID 1, and a network of its own."""

import contextlib
import ctypes
import os
import subprocess
import sysconfig
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

# The first is a machine with cgroup v2 alone; the other two are the hybrid layout.
_CGROUP_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"

# This runs in a mount namespace of its own, so its mounts end with it.
_BOOT = """
set -e
for cgroup in $CGROUPS; do echo $$ >"$cgroup/cgroup.procs"; done
mount -t tmpfs tmpfs /run
mkdir /run/root
mount -t tmpfs -o mode=755 tmpfs "$CHANGES"
mkdir "$CHANGES/upper" "$CHANGES/work"
mount -t overlay -o "lowerdir=$IMAGE,upperdir=$CHANGES/upper,workdir=$CHANGES/work" root /run/root
echo "$NAME" >/run/root/etc/hostname
exec "$@"
"""


class Container:
    def __init__(self, pid):
        self.pid = pid

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root", str(inside).lstrip("/"))

    def command(self, script, user="root"):
        home = {"root": "/root", "placerd": "/var/lib/placerd"}.get(user, f"/home/{user}")
        enter = ("nsenter", "--target", str(self.pid), "--all", "env", "-i", f"PATH={_PATH}")
        become = ("setpriv", "--reuid", user, "--regid", user, "--init-groups")
        shell = ("env", "-C", home, f"HOME={home}", f"USER={user}", "LANG=C.UTF-8", "bash")
        return [*enter, *become, *shell, "-eo", "pipefail", "-c", script]

    def attempt(self, script, user="root"):
        """Its stdout holds stderr too."""
        return subprocess.run(
            self.command(script, user),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def run(self, script, user="root"):
        done = self.attempt(script, user)
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{self.journal()[-3000:]}"
        return done.stdout.strip()

    @contextlib.contextmanager
    def network(self):
        """Sockets that this thread opens meanwhile belong to the container's network for good."""
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path(f"/proc/{self.pid}/ns/net").open() as inside,
        ):
            setns = ctypes.CDLL(None).setns
            assert setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), 0) == 0

    def journal(self, options=""):
        return self.attempt(f"journalctl --unit placerd --output cat {options}").stdout


@contextlib.contextmanager
def booted(image, folder, *, name, binds):
    """`binds` are arguments for systemd-nspawn's --bind, as `outside:inside`."""
    changes = folder / f"{name}-changes"
    changes.mkdir()
    log_path = folder / f"{name}.log"
    with _cgroups(f"placerd-test-{os.getpid()}-{name}") as cgroups, log_path.open("w") as log:
        nspawn = subprocess.Popen(
            [
                *("setpriv", "--pdeathsig", "TERM", "unshare", "--mount", "sh", "-c", _BOOT, "sh"),
                *_nspawn_of(image),
                *("--boot", "--directory=/run/root", f"--machine={name}", "--private-network"),
                *("--register=no", "--keep-unit", "--link-journal=no", "--console=passive"),
                *(f"--bind={bind}" for bind in binds),
            ],
            env={
                "PATH": _PATH,
                "CGROUPS": " ".join(map(str, cgroups)),
                "CHANGES": str(changes),
                "IMAGE": str(image),
                "NAME": name,
                "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1",
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            container = Container(wait_for(lambda: _init_pid(nspawn, log_path), what="PID 1"))
            wait_for(lambda: _is_up(container), what="the boot")
            yield container
        finally:
            _shut_down(nspawn)


def _nspawn_of(image):
    """The image's own, because installing one on this machine would upgrade its systemd."""
    libraries = image / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    loader = next(libraries.glob("ld-linux*"))
    search = f"{libraries}:{libraries}/systemd"
    return (loader, "--library-path", search, image / "usr/bin/systemd-nspawn")


def _init_pid(nspawn, log_path):
    assert nspawn.poll() is None, log_path.read_text()
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process(nspawn.pid).children()
        return next((child.pid for child in children if child.name() == "systemd"), None)


def _is_up(container):
    return container.attempt("systemctl is-active --quiet multi-user.target").returncode == 0


def _shut_down(nspawn):
    """The first SIGTERM asks for an orderly shutdown, and the second ends it."""
    nspawn.terminate()
    try:
        nspawn.wait(30)
    except subprocess.TimeoutExpired:
        nspawn.terminate()
        nspawn.wait(30)


@contextlib.contextmanager
def _cgroups(name):
    """Keeps the container's cgroups out of the machine's own."""
    made = [Path(mount, name) for mount in _CGROUP_MOUNTS if Path(mount, "cgroup.procs").exists()]
    for cgroup in made:
        cgroup.mkdir()
    try:
        yield made
    finally:
        for cgroup in made:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                wait_for(lambda folder=folder: _removed(folder), what=f"{folder} to empty")


def _removed(cgroup):
    with contextlib.suppress(OSError):
        Path(cgroup).rmdir()
    return not Path(cgroup).exists()
