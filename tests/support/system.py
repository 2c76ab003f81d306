"""What tests need from the machine."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

PLACERD = (sys.executable, "-P", "-m", "placerd.cli")
# Well below the usual limit of 1024 open files.
MAX_RESERVED_PORTS = 200

_reserved = []


def unavailable(reason):
    """Skip on a developer's machine; fail in CI, where nothing may be skipped."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name, *, package):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or unavailable(f"needs {name}, from the system package {package}")


def free_port(count=1):
    """A port that nothing listens on, or the first of `count` in a row.

    Each stays bound here, so the kernel gives it to no test that runs beside this one. It still
    refuses connections, and a server that sets SO_REUSEADDR, as nearly all do, can listen on it.
    """
    while True:
        first = _reserve(0)
        with contextlib.suppress(OSError, OverflowError):
            for port in range(first + 1, first + count):
                _reserve(port)
            return first


def _reserve(port):
    if len(_reserved) == MAX_RESERVED_PORTS:
        _reserved.pop(0).close()
    holder = socket.socket()
    _reserved.append(holder)
    holder.bind(("127.0.0.1", port))
    # Only after binding, so that a port which another test has reserved is refused.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def placerd(*arguments, **options):
    """Run the command line to its end."""
    command = [*PLACERD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
