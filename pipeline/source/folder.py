"""The pictures of a folder and its subfolders.

Paths are bytes here, because a file's name need not be text, and `Path` objects are large.
"""

import functools
import heapq
import itertools
import logging
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from placerd.pipeline.model.picture_files import PICTURE_SUFFIXES
from placerd.pipeline.source.frames import (
    MAX_PICTURE_BYTES,
    Content,
    SourceError,
    SourceFrame,
    file_content,
)

log = logging.getLogger(__name__)

Entry = tuple[bytes, bytes]
"""A path inside the folder, and its mark."""

# Thumbnails and resource forks, as macOS and Synology leave them, and what only root may read.
_LITTER = (b".", b"@", b"__MACOSX", b"lost+found")
_DIGITS = re.compile(rb"0*(\d+)")
_RUN_ENTRIES = 2048
_BLOCK_ENTRIES = 64


def is_picture_file(path: Path | bytes) -> bool:
    """Judged by its name."""
    name = os.fsdecode(path).rpartition("/")[2].lower()
    return name.endswith(tuple(PICTURE_SUFFIXES)) and not name.startswith(".")


class Folder:
    """A folder, or one picture as if it stood alone in its folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._only = None if path.is_dir() else os.fsencode(path.name)
        self.root = os.fsencode(path.parent if self._only else path) + b"/"

    def names(self, on_folder: Callable[[bytes], None] = lambda _path: None) -> Iterator[bytes]:
        """The pictures' paths inside the folder, unsorted. Links are followed, but not in circles.

        A subfolder that cannot be listed is given too, ending in a slash, so that it gets an error.
        `on_folder` is called with each folder's whole path, before that is listed.
        """
        if self._only:
            on_folder(self.root)
            yield self._only
            return
        visited, waiting = set(), [b""]
        while waiting:
            parent = waiting.pop()
            if (real := hash(os.path.realpath(self.root + parent))) in visited:
                continue
            visited.add(real)
            on_folder(self.root + parent)
            subfolders: list[bytes] = []
            try:
                yield from self._list(parent, subfolders)
            except OSError as error:
                if not parent:
                    raise SourceError(
                        f"placerd's user may not read {self.path}: {error.strerror}"
                    ) from error
                yield parent
            waiting += sorted(subfolders, reverse=True)

    def read(self, name: bytes) -> bytes:
        path = self.root + name
        try:
            if name.endswith(b"/"):
                with os.scandir(path) as entries:
                    next(entries, None)
                raise SourceError("this folder could not be listed")
            status = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_PICTURE_BYTES:
                raise SourceError(f"it is not a file of up to {MAX_PICTURE_BYTES >> 20} MB")
            with open(path, "rb") as file:  # noqa: PTH123
                return file.read(MAX_PICTURE_BYTES)
        except OSError as error:
            raise SourceError(f"cannot read it: {error.strerror}") from error

    def _list(self, parent: bytes, subfolders: list[bytes]) -> Iterator[bytes]:
        with os.scandir(self.root + parent) as entries:
            for entry in entries:
                try:
                    is_folder = entry.is_dir()
                except OSError:  # A link to where placerd's user may not look.
                    is_folder = not is_picture_file(entry.name)
                if is_folder:
                    if not entry.name.startswith(_LITTER):
                        subfolders.append(parent + entry.name + b"/")
                elif is_picture_file(entry.name):
                    yield parent + entry.name
                elif not entry.name.startswith(b"."):
                    _log_other_file(entry.name)


class Listing:
    """Entries in natural order, with 2.jpg before 10.jpg.

    They are sorted in short runs, kept compressed and merged as they are read, so that 100,000
    take a few megabytes.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._runs: list[list[bytes]] = []
        entries = iter(entries)
        while run := sorted(itertools.islice(entries, _RUN_ENTRIES), key=_entry_order):
            blocks = (run[at : at + _BLOCK_ENTRIES] for at in range(0, len(run), _BLOCK_ENTRIES))
            self._runs.append([zlib.compress(msgspec.msgpack.encode(each)) for each in blocks])

    def __bool__(self) -> bool:
        return bool(self._runs)

    def __iter__(self) -> Iterator[Entry]:
        return iter(heapq.merge(*map(_unpacked, self._runs), key=_entry_order))


def picture_frames(path: Path, *, after: bytes = b"") -> Iterator[SourceFrame]:
    """One picture, or those of a folder in natural order. `after` is the mark of one to follow."""
    folder = Folder(path)
    listing = Listing((name, b"") for name in folder.names())
    if not listing:
        raise SourceError(
            f"{path} holds no pictures",
            fix="Put pictures there. To wait for them quietly, set source.watch.",
        )

    def load(name: bytes) -> Content:
        return file_content(folder.read(name))

    last = _natural_order(after)
    for name, _ in itertools.dropwhile(lambda entry: _entry_order(entry) <= last, listing):
        yield SourceFrame(functools.partial(load, name), time.time(), shown_name(name), mark=name)


def shown_name(name: bytes) -> str:
    return name.decode(errors="replace")


def _natural_order(name: bytes) -> tuple[bytes, bytes]:
    # A number sorts before any letter, then by its length, then by its digits.
    return _DIGITS.sub(lambda match: b"\0%c%b" % (len(match[1]), match[1]), name), name


def _entry_order(entry: Entry) -> tuple[bytes, bytes]:
    return _natural_order(entry[0])


def _unpacked(run: list[bytes]) -> Iterator[Entry]:
    for block in run:
        yield from msgspec.msgpack.decode(zlib.decompress(block), type=list[Entry])


_MAX_LOGGED_SUFFIXES = 20
_logged_suffixes: set[bytes] = set()


def _log_other_file(name: bytes) -> None:
    """Once for each suffix, in case such files were meant to be read."""
    suffix = name.rpartition(b".")[2] if b"." in name else b""
    if suffix not in _logged_suffixes and len(_logged_suffixes) < _MAX_LOGGED_SUFFIXES:
        _logged_suffixes.add(suffix)
        log.info("files like %r are not read: that is not a picture's suffix", shown_name(name))
