"""Stores which files of a watched folder have had their results, for the daemon's next start.

After its first line, the file holds records of a sign and a file's mark: `+` when the result has
reached the broker, `-` when the file has gone. A mark is a hash, so a damaged one matches no file:
damage can only make a picture be read again. Records are appended and not synced, which lets the
kernel gather many into one write to an SD card.
"""

import hashlib
import logging
import threading
from pathlib import Path
from urllib.parse import quote

import numpy as np

from placerd.pipeline.protocol.source_progress import WATCH_MARK_BYTES
from placerd.support.files import replacing

log = logging.getLogger(__name__)

HEADER = b"placerd watched files 1\n"
# Enough for several million files.
MAX_BYTES = 64 << 20
# The file is written anew once it is twice the size it needs, and this much more.
SLACK_BYTES = 64 << 10
# A name in Chinese grows ninefold when it is quoted, and a file's name has at most 255 bytes.
MAX_STEM_CHARACTERS = 200
_RECORD = np.dtype([("sign", "S1"), ("mark", np.uint64)])


def journal_path(state_dir: Path, source: str) -> Path:
    stem = quote(source, safe="")
    if len(stem) > MAX_STEM_CHARACTERS:
        stem = hashlib.sha256(source.encode()).hexdigest()
    return state_dir / "sources" / f"{stem}.watched"


class WatchJournal:
    """`add` and `remove` only take note, on any thread; `flush` writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._unwritten = bytearray()
        self._stored_bytes = 0
        """The size of the records in the file. 0 if the file must be written anew."""
        self._marks = 0
        self._failed = False

    def load(self) -> bytes:
        """The stored marks, end to end."""
        marks = _replay(self._read())
        self._marks = len(marks) // WATCH_MARK_BYTES
        return marks

    def add(self, mark: bytes) -> None:
        with self._lock:
            self._unwritten += b"+" + mark
            self._marks += 1

    def remove(self, marks: bytes) -> None:
        with self._lock:
            self._unwritten += _records(b"-", marks)
            self._marks -= len(marks) // WATCH_MARK_BYTES

    def flush(self) -> None:
        with self._lock:
            records, self._unwritten = bytes(self._unwritten), bytearray()
        if not records:
            return
        try:
            self._write(records)
            self._failed = False
        except OSError as error:
            if not self._failed:
                log.warning(
                    "cannot write %s (%s), so a restart will read pictures again",
                    self._path,
                    error.strerror,
                )
            self._failed, self._stored_bytes = True, 0

    def _write(self, records: bytes) -> None:
        size = self._stored_bytes + len(records)
        if self._stored_bytes and size <= 2 * self._marks * _RECORD.itemsize + SLACK_BYTES:
            with self._path.open("r+b") as file:
                file.seek(len(HEADER) + self._stored_bytes)
                file.write(records)
            self._stored_bytes = size
            return
        with replacing(self._path) as draft, draft.open("wb") as file:
            marks = _replay(self._read() + records)
            file.write(HEADER + _records(b"+", marks))
        self._marks = len(marks) // WATCH_MARK_BYTES
        self._stored_bytes = self._marks * _RECORD.itemsize

    def _read(self) -> bytes:
        """The file's whole records."""
        try:
            if not self._path.is_file():
                return b""
            with self._path.open("rb") as file:
                if file.read(len(HEADER)) == HEADER and self._path.stat().st_size <= MAX_BYTES:
                    records = file.read()
                    return records[: len(records) - len(records) % _RECORD.itemsize]
            reason = "it is damaged, or from a newer placerd"
        except OSError as error:
            reason = str(error.strerror)
        log.warning("cannot use %s (%s), so its pictures are read again", self._path, reason)
        return b""


def _records(sign: bytes, marks: bytes) -> bytes:
    records = np.empty(len(marks) // WATCH_MARK_BYTES, _RECORD)
    records["sign"], records["mark"] = sign, np.frombuffer(marks, np.uint64)
    return records.tobytes()


def _replay(records: bytes) -> bytes:
    """The marks whose last record is a `+`."""
    latest_first = np.frombuffer(records, _RECORD)[::-1]
    marks, latest = np.unique(latest_first["mark"], return_index=True)
    return bytes(marks[latest_first["sign"][latest] == b"+"].tobytes())
