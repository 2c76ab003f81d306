"""The release and the present code, each with a Python of its own."""

import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.system import unavailable

RELEASE_COMMIT = "606ed9d"

_REPOSITORY = Path(__file__).parents[2]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "placerd-tests"


@dataclass(frozen=True)
class Version:
    python: str

    def run(self, *arguments):
        """Run its Python to the end, and return what that printed."""
        return _run(self.python, "-P", *arguments)

    def placerd(self, *arguments):
        return self.run("-m", "placerd.cli", *arguments)

    def json(self, subcommand, *arguments):
        return json.loads(self.placerd(subcommand, "--json", *arguments))

    def node(self, cluster, name, /, *, prefix=(), **sections):
        # The shell drops the Python that the cluster would use, and puts this one in its place.
        prefix = (*prefix, "sh", "-c", 'shift; exec "$0" "$@"', self.python)
        return cluster.node(name, prefix=prefix, **sections)


def present():
    return Version(sys.executable)


def release():
    """Installed from git on first use, without extras, and kept outside the repository."""
    venv = _CACHE / f"release-{RELEASE_COMMIT}-python-{platform.python_version()}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "release.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "installed").exists():
            _install(venv)
            (venv / "installed").touch()
    return Version(str(venv / "bin/python"))


def _install(venv):
    git = ("git", "-C", _REPOSITORY)
    if subprocess.run([*git, "cat-file", "-e", RELEASE_COMMIT], check=False).returncode:
        unavailable(f"needs commit {RELEASE_COMMIT}: git fetch --unshallow")
    shutil.rmtree(venv, ignore_errors=True)
    _run(sys.executable, "-m", "venv", venv)
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "placerd.tar")
        _run(*git, "archive", "--prefix=placerd/", "-o", archive, RELEASE_COMMIT)
        _run(venv / "bin/python", "-m", "pip", "install", archive)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout
