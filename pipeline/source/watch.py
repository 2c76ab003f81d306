"""Reads the pictures of a folder as they arrive.

It looks for itself, since the kernel reports no changes that other machines make on NFS or SMB.
A *scan* takes every file's size and time. Between scans, a *glance* at the folders' own times
shows whether a file has come or gone.
"""

import bisect
import functools
import hashlib
import heapq
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from placerd.pipeline.protocol.source_messages import SourceForgot, SourceStep
from placerd.pipeline.protocol.source_progress import WATCH_MARK_BYTES
from placerd.pipeline.source.folder import Entry, Folder, Listing, shown_name
from placerd.pipeline.source.frames import (
    Content,
    NotReadyError,
    SourceError,
    SourceFrame,
    file_content,
)
from placerd.pipeline.source.whole_files import has_end_marker, is_whole

# A file must stay as it is for this long. Uploaders often rename it, or set its time, at the end.
SETTLE_S = 1.0
# A file that is not whole gets its error once it has stayed as it is for this long.
GIVE_UP_S = 30.0
GLANCE_PERIOD_S = 0.5
MIN_SCAN_PERIOD_S = 2.0
# The share of a core that scans may take while nothing changes, and while files keep coming.
IDLE_CPU_RATIO = 0.005
BUSY_CPU_RATIO = 0.25
MAX_GLANCED_FOLDERS = 256
MAX_UNFINISHED_FILES = 4096


class Watch:
    """`known` gives the marks, end to end, of the files that have been taken so far."""

    def __init__(
        self,
        path: Path,
        *,
        known: Callable[[], bytes],
        report: Callable[[SourceStep | SourceForgot], None],
    ) -> None:
        self._folder = Folder(path)
        self._known = known
        self._report = report
        self._folders: list[tuple[int, bytes]] = []
        """A heap of the folders that changed last, with their times."""
        self._unfinished: dict[Entry, float] = {}
        """Files that are not whole, with the time at which each is given up."""
        self._changing: set[bytes] = set()
        self._device: int | None = None
        """The file system on which pictures were last found."""

    def frames(self) -> Iterator[SourceFrame]:
        """For ever. Each frame must be loaded before the next is asked for."""
        while True:
            self._report(SourceStep("list"))
            started_s = time.thread_time()
            arrivals = Listing(self._scan())
            cost_s, scanned_s = time.thread_time() - started_s, time.monotonic()
            if arrivals:
                time.sleep(SETTLE_S)
                yield from self._settled(arrivals)
            self._report(SourceStep("idle"))
            time.sleep(max(0, scanned_s + cost_s / BUSY_CPU_RATIO - cost_s - time.monotonic()))
            # A folder's time is coarse, so a glance may miss a file that came just after another.
            if not arrivals:
                self._wait_for_change(scanned_s + max(MIN_SCAN_PERIOD_S, cost_s / IDLE_CPU_RATIO))

    def _scan(self) -> Iterator[Entry]:
        """The files that are due a reading. At its end, those that have gone are forgotten."""
        known = np.sort(np.frombuffer(self._known(), np.uint64))
        numbers, present = known.data, np.zeros(len(known), bool)
        unfinished, self._unfinished, self._folders = self._unfinished, {}, []
        is_empty, is_complete = True, True
        for name in self._folder.names(self._note_folder):
            is_empty = False
            is_complete &= not name.endswith(b"/") or not self._is_readable(name)
            mark = self._mark(name)
            number = memoryview(mark).cast("Q")[0]
            at = bisect.bisect_left(numbers, number)
            if at < len(numbers) and numbers[at] == number:
                present[at : bisect.bisect_right(numbers, number, at)] = True
                continue
            if (due_s := unfinished.get((name, mark))) is not None:
                self._unfinished[name, mark] = due_s
            if due_s is None or due_s <= time.monotonic():
                yield name, mark
        if self._is_mounted(is_empty=is_empty) and is_complete and not present.all():
            self._report(SourceForgot(known[~present].tobytes()))

    def _is_mounted(self, *, is_empty: bool) -> bool:
        """A share that is not mounted looks like an empty folder, but its files will be back."""
        status = _status(self._folder.root)
        device = status.st_dev if status else None
        if not is_empty:
            self._device = device
        return device is not None and device == self._device

    def _note_folder(self, path: bytes) -> None:
        heapq.heappush(self._folders, (_changed_ns(path), path))
        if len(self._folders) > MAX_GLANCED_FOLDERS:
            heapq.heappop(self._folders)

    def _settled(self, arrivals: Listing) -> Iterator[SourceFrame]:
        changing, self._changing = self._changing, set()
        for name, scanned_mark in arrivals:
            mark = self._mark(name)
            is_changing = mark != scanned_mark
            if is_changing and len(self._changing) < MAX_UNFINISHED_FILES:
                self._changing.add(name)
            # A picture that is overwritten all the time never settles, and is read nonetheless.
            if not is_changing or name in changing:
                load = functools.partial(self._load, name, mark, is_changing=is_changing)
                yield SourceFrame(load, time.time(), shown_name(name), mark=mark)

    def _load(self, name: bytes, mark: bytes, *, is_changing: bool) -> Content:
        due_s = self._unfinished.pop((name, mark), time.monotonic() + GIVE_UP_S)
        try:
            file = self._folder.read(name)
        except SourceError:
            if not os.path.lexists(self._folder.root + name):
                raise NotReadyError from None
            file = None
            if due_s <= time.monotonic():
                raise
        if self._mark(name) != mark or (is_changing and not has_end_marker(file or b"")):
            raise NotReadyError
        if file and is_whole(file):
            return file_content(file)
        if time.monotonic() < due_s:
            if len(self._unfinished) < MAX_UNFINISHED_FILES:
                self._unfinished[name, mark] = due_s
            raise NotReadyError
        file_content(file or b"")  # Its error says more, if it has one.
        raise SourceError(
            f"the picture is cut short or damaged, and has not changed for {GIVE_UP_S:g} s"
        )

    def _wait_for_change(self, until_s: float) -> None:
        until_s = min(until_s, min(self._unfinished.values(), default=math.inf))
        while time.monotonic() < until_s:
            time.sleep(GLANCE_PERIOD_S)
            if any(_changed_ns(path) != changed_ns for changed_ns, path in self._folders):
                return
            if any(self._mark(name) != mark for name, mark in self._unfinished):
                return

    def _mark(self, name: bytes) -> bytes:
        """It changes with the file's content, and when the file becomes readable.

        Inode numbers are left out, as FAT and SMB give new ones at each mount.
        """
        path = self._folder.root + name
        status = None if name.endswith(b"/") else _status(path)
        facts = (
            (status.st_size, status.st_mtime_ns, self._is_readable(name)) if status else (0,) * 3
        )
        text = b"%b\0%d %d %d" % (path, *facts)
        return hashlib.blake2b(text, digest_size=WATCH_MARK_BYTES).digest()

    def _is_readable(self, name: bytes) -> bool:
        return os.access(self._folder.root + name, os.R_OK)


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return None


def _changed_ns(folder: bytes) -> int:
    status = _status(folder)
    return status.st_mtime_ns if status else 0
