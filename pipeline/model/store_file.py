"""A stored model while it is open, and the check that it still is what its id says."""

import hashlib
import mmap
import os
import time
import weakref
from pathlib import Path
from typing import IO

from placerd.pipeline.model.errors import ModelDamagedError

CHUNK_BYTES = 256 << 10
# A card that loses bits leaves the file's times alone, so a checksum is trusted only this long.
TRUST_CHECKSUM_S = 30.0


class StoredFile:
    """Stays readable if the file is deleted or replaced. Any thread may use it."""

    def __init__(self, file: IO[bytes], model_id: str, path: Path) -> None:
        self.model_id = model_id
        self.path = path
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.content = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ)
        self._checked: tuple[int, int] | None = None
        self._checked_s = 0.0

    @property
    def is_at_path(self) -> bool:
        """Whether a library that opens `path` gets this very file."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def fileno(self) -> int:
        return self._descriptor

    def chunk(self, offset: int) -> bytes:
        return os.pread(self._descriptor, CHUNK_BYTES, offset)

    def verify(self) -> None:
        """Raise `ModelDamagedError` unless the content is intact. This may read all of it."""
        if time.monotonic() - self._checked_s > TRUST_CHECKSUM_S:
            self._checksum()
        self.verify_unchanged()

    def verify_unchanged(self) -> None:
        """Like `verify`, but one system call unless the file has been written to."""
        if self._stamp() != self._checked:
            self._checksum()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_ctime_ns

    def _checksum(self) -> None:
        stamp, digest = self._stamp(), hashlib.sha256()
        damaged = f"the stored copy of model {self.model_id[:12]} is damaged"
        try:
            for offset in range(0, stamp[0], CHUNK_BYTES):
                digest.update(self.chunk(offset))
        except OSError as error:
            raise ModelDamagedError(f"{damaged}: {error.strerror}") from error
        if digest.hexdigest() != self.model_id:
            self._checked = None
            raise ModelDamagedError(damaged)
        self._checked, self._checked_s = stamp, time.monotonic()
