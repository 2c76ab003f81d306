"""What tests need from the machine."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

PLACERD = (sys.executable, "-P", "-m", "placerd.cli")


def unavailable(reason):
    """Skip on a developer's machine; fail in CI, where nothing may be skipped."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name, *, package):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or unavailable(f"needs {name}, from the system package {package}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def placerd(*arguments, **options):
    """Run the command line to its end."""
    command = [*PLACERD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
