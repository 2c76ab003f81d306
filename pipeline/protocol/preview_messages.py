"""How the live page's server gets a source's latest picture.

It connects to the source's preview socket and sends the `serial` that it already has, as a line of
text. The source answers with one `PreviewFrame` in MessagePack, or with nothing if it has no other.
"""

import hashlib
from pathlib import Path
from typing import Any

from msgspec import Struct

# A larger picture file is shown by its result alone.
MAX_PREVIEW_BYTES = 16 << 20


class PreviewFrame(Struct, frozen=True, kw_only=True):
    serial: str
    """Differs between any two frames, also across restarts of the source."""
    time: float
    name: str | None
    size: tuple[int, int]
    """Width and height of the upright original, to which the result refers."""
    result: Any
    error: str | None
    picture: bytes
    """A picture file, or RGB pixels if there is a `shape`. Empty if there is nothing to show."""
    shape: tuple[int, ...] | None = None


def preview_socket(runtime_dir: Path, source: str) -> Path:
    """Its name is no longer than `control.sock`, for which the config makes sure there is room."""
    return runtime_dir / f"{hashlib.sha256(source.encode()).hexdigest()[:8]}.src"
