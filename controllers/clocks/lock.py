"""One placerd to a board."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from placerd.controllers.clocks.cpufreq import CPU_FOLDER
from placerd.core.errors import ConfigError, PlacerdError

# Long enough for a `placerd restore`, or a process that is just dying, to let go.
_PATIENCE_S = 2.0


class BoardBusyError(PlacerdError):
    """Another placerd is in charge of this board."""


@contextlib.contextmanager
def lock_board(root: Path, *, patience_s: float = _PATIENCE_S) -> Iterator[None]:
    """Lock one of the board's own folders.

    That takes no privilege, leaves no file, holds whatever `runtime_dir` each daemon has, and ends
    with the process however it dies.
    """
    folder = root / CPU_FOLDER if (root / CPU_FOLDER).is_dir() else root
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise ConfigError(f"hardware.root: cannot open {folder}: {error.strerror}") from error
    try:
        deadline_s = time.monotonic() + patience_s
        while not _try_lock(descriptor):
            if time.monotonic() > deadline_s:
                raise BoardBusyError(
                    f"another placerd is already running on this board (hardware.root: {root}). "
                    "Stop it first; it puts the clocks back as it goes."
                )
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def is_locked(root: Path) -> bool:
    try:
        with lock_board(root, patience_s=0):
            return False
    except BoardBusyError:
        return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
