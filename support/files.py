"""Files that are replaced in one step, and files that live only in memory."""

import contextlib
import ctypes
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_PATTERN = "*.partial*"
_MFD_CLOEXEC = 1


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Give the path of a draft to create, which replaces `path` unless the block raises.

    Readers find the old content or the new; with `sync`, also after a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Some libraries choose a format by the suffix.
    draft = path.with_name(f".{secrets.token_hex(8)}.partial{path.suffix}")
    try:
        yield draft
        if sync:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def memory_file(name: str) -> BinaryIO:
    """A file that is on no disk. `/proc/self/fd/` has a path to it."""
    # Some builds of Python lack `os.memfd_create`; the C library does not.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "wb")
