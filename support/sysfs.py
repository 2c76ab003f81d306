"""Reading and writing the kernel's one-value files."""

import contextlib
import os
import re
from pathlib import Path

_PAGE_BYTES = 4096


def read_text(path: Path) -> str | None:
    """None if the file is missing or its driver has nothing to say."""
    # Unbuffered, because a buffered file turns a driver's EAGAIN into a TypeError.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = os.read(descriptor, _PAGE_BYTES)
        finally:
            os.close(descriptor)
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
    content = f"{value}\n".encode()
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, content)
        # Truncating afterwards means that a reader of a plain file never finds it empty.
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, len(content))
    finally:
        os.close(descriptor)


def find(folder: Path, pattern: str) -> list[Path]:
    """Matches in the kernel's order, in which policy10 follows policy9."""
    try:
        return sorted(folder.glob(pattern), key=_numbers_in_order)
    except OSError:
        return []


def hwmon_devices(root: Path) -> list[tuple[str, Path]]:
    folders = find(root / "sys/class/hwmon", "hwmon*")
    return [(name, folder) for folder in folders if (name := read_text(folder / "name"))]


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), str(path))
