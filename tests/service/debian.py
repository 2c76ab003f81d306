"""A minimal Debian and the wheels to install into it, cached outside the repository."""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.system import require_program

REPOSITORY = Path(__file__).parents[2]
SUITE = os.environ.get("SUITE", "bookworm")

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "placerd-tests"
_PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}
# What Raspberry Pi OS Lite has and placerd or its guide uses; and systemd-nspawn, to boot it with.
_INSTALLED = "systemd-sysv systemd-container dbus python3-venv sudo iproute2 procps curl ssh"
# The container has no network, so what the guide installs must be in apt's cache.
_DOWNLOADED = "mosquitto mosquitto-clients"


def debian_root(suite):
    def build(root):
        debootstrap = require_program("debootstrap", package="debootstrap")
        _run(debootstrap, "--variant=minbase", suite, root)
        install = ("chroot", root, "apt-get", "install", "-y", "--no-install-recommends")
        _run(*install, "-o", "Dpkg::Options::=--force-unsafe-io", *_INSTALLED.split())
        _run("chroot", root, "apt-get", "clean")
        _run(*install, "--download-only", *_DOWNLOADED.split())

    return _cached(suite, _INSTALLED + _DOWNLOADED, build)


def wheelhouse(suite):
    """All that `install.sh --lean` needs."""
    constraints = REPOSITORY / "constraints.txt"

    def build(folder):
        target = ("--python-version", _PYTHONS[suite], "--only-binary", ":all:")
        wanted = ("--no-deps", "--requirement", constraints)
        _run(sys.executable, "-m", "pip", "download", *target, "--dest", folder, *wanted)

    return _cached(f"{suite}-wheels", constraints.read_text(), build)


def write_wheel(folder, name, version, source):
    """A made-up release of a library, with one module."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", f"{name}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,")


def _cached(name, recipe, build):
    folder = _CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        if partial.exists():
            shutil.rmtree(partial)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(folder)
    return folder


def _run(*command):
    """In a mount namespace of its own, so that even an interrupted run leaves no mount."""
    done = subprocess.run(
        ["unshare", "--mount", *map(str, command)],
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:]
