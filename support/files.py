"""Writing a file so that readers, and a power cut, find either the old content or the new."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

DRAFT_PATTERN = "*.partial*"


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Give the path of a draft to create, which replaces `path` unless the block raises."""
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
