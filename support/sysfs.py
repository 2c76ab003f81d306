"""Reading and writing the kernel's one-value files, without ever waiting long for a driver."""

import contextlib
import os
import re
from pathlib import Path

from placerd.support.blocking import call_or_give_up

_PAGE_BYTES = 4096


def read_text(path: Path) -> str | None:
    """None if the file is missing or its driver has nothing to say."""
    try:
        content = call_or_give_up(path, lambda: _read(path))
    except OSError:
        return None
    return content.decode(errors="replace").strip("\0 \t\r\n") or None


def read_int(path: Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path) or "", base)
    except ValueError:
        return None


def read_ints(path: Path) -> list[int]:
    return [int(word) for word in (read_text(path) or "").split() if word.isdecimal()]


def write_int(path: Path, value: int) -> None:
    """Raises the kernel's refusal as an OSError."""
    call_or_give_up(path, lambda: _write(path, f"{value}\n".encode()))


def find(folder: Path, pattern: str) -> list[Path]:
    """Matches in the kernel's order, in which policy10 follows policy9."""
    try:
        return call_or_give_up(folder, lambda: sorted(folder.glob(pattern), key=_numbers_in_order))
    except OSError:
        return []


def hwmon_devices(root: Path) -> list[tuple[str, Path]]:
    folders = find(root / "sys/class/hwmon", "hwmon*")
    return [(name, folder) for folder in folders if (name := read_text(folder / "name"))]


def _read(path: Path) -> bytes:
    # Unbuffered, because a buffered file turns a driver's EAGAIN into a TypeError.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, _PAGE_BYTES)
    finally:
        os.close(descriptor)


def _write(path: Path, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    try:
        os.write(descriptor, content)
        # Truncating afterwards means that a reader of a plain file never finds it empty.
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, len(content))
    finally:
        os.close(descriptor)


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), str(path))
