"""A minimal Debian and the wheels to install into it, cached outside the repository."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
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


def debian_root():
    def build(root):
        debootstrap = require_program("debootstrap", package="debootstrap")
        _run(debootstrap, "--variant=minbase", SUITE, root)
        install = ("chroot", root, "apt-get", "install", "-y", "--no-install-recommends")
        _run(*install, "-o", "Dpkg::Options::=--force-unsafe-io", *_INSTALLED.split())
        _run("chroot", root, "apt-get", "clean")
        _run(*install, "--download-only", *_DOWNLOADED.split())

    return _cached(SUITE, _INSTALLED + _DOWNLOADED, build)


def wheelhouse():
    """All that `install.sh --lean` needs."""
    pyproject = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    project = pyproject["project"]
    wanted = [
        *pyproject["build-system"]["requires"],
        *project["dependencies"],
        *project["optional-dependencies"]["video"],
    ]

    def build(folder):
        target = ("--python-version", _PYTHONS[SUITE], "--only-binary", ":all:")
        _run(sys.executable, "-m", "pip", "download", *target, "--dest", folder, *wanted)

    return _cached(f"{SUITE}-wheels", " ".join(wanted), build)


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
