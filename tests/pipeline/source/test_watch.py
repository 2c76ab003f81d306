"""A real folder, on a clock that moves only when the watch sleeps."""

import os
import time

import pytest

from placerd.pipeline.protocol.source_messages import SourceForgot, SourceStep
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.pipeline.source import watch
from placerd.pipeline.source.frames import NotReadyError, SourceError
from tests.support.sources import GREEN, RED, paint


class Watching:
    """`run` plays changes to the folder, by their time in seconds, and gives what was read."""

    time = staticmethod(time.time)

    def __init__(self, folder):
        self.folder, self.progress = folder, SourceProgress()
        self.scans, self.scan_cost_s, self._cpu_s = 0, 0.0, 0.0

    def run(self, changes=None, *, until_s=10):
        self.now_s, self._until_s, self._changes = 0.0, until_s, dict(changes or {})
        self.outcomes, self.times_s = [], []
        folder = watch.Watch(
            self.folder, known=lambda: bytes(self.progress.watched), report=self._note
        )
        with pytest.raises(TimeoutError):
            self._read(folder.frames())
        return self.outcomes

    def monotonic(self):
        return self.now_s

    def thread_time(self):
        self._cpu_s += self.scan_cost_s  # It is read before each scan, and after.
        return self._cpu_s

    def sleep(self, duration_s):
        self.now_s += duration_s
        for at_s in sorted(at_s for at_s in self._changes if at_s <= self.now_s):
            self._changes.pop(at_s)()
        if self.now_s > self._until_s:
            raise TimeoutError

    def _note(self, event):
        if isinstance(event, SourceForgot):
            self.progress.forget(event.marks)
        self.scans += event == SourceStep("list")

    def _read(self, frames):
        for frame in frames:
            try:
                outcome = frame.load().pixels
            except NotReadyError:
                continue
            except SourceError as error:
                outcome = str(error)
            self.outcomes.append((frame.name, outcome))
            self.times_s.append(self.now_s)
            self.progress.note_result(0, frame.mark, watched=True)


@pytest.fixture
def watching(tmp_path, monkeypatch):
    (tmp_path / "drop").mkdir()
    os.utime(tmp_path / "drop", (0, 0))
    watching = Watching(tmp_path / "drop")
    monkeypatch.setattr(watch, "time", watching)
    return watching


@pytest.fixture
def jpeg(tmp_path):
    return paint(tmp_path / "red.jpg", RED).read_bytes()


def write(path, content):
    def change():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)

    return change


def test_files_are_read_once_as_they_arrive_in_a_folder_that_was_empty(watching, jpeg):
    drop = watching.folder
    changes = {2: write(drop / "b.jpg", jpeg), 6: write(drop / "day 2" / "a.jpg", jpeg)}
    assert watching.run(changes, until_s=60) == [("b.jpg", jpeg), ("day 2/a.jpg", jpeg)]
    assert watching.run() == []


def test_an_upload_with_long_pauses_is_read_when_whole_and_holds_up_no_other(watching, jpeg):
    slow = watching.folder / "a.jpg"
    sizes = {1: 0, 20: 100, 40: len(jpeg) - 2, 60: len(jpeg)}
    changes = {at_s: write(slow, jpeg[:size]) for at_s, size in sizes.items()}
    changes[5] = write(watching.folder / "b.jpg", jpeg)
    assert watching.run(changes, until_s=120) == [("b.jpg", jpeg), ("a.jpg", jpeg)]


@pytest.mark.parametrize("draft", ["a.jpg.part", ".a.jpg", ".a.jpg.Xy12", "a.jpg.filepart"])
def test_an_upload_under_a_temporary_name_is_read_under_its_last(watching, jpeg, draft):
    draft = watching.folder / draft
    changes = {1: write(draft, jpeg), 50: lambda: draft.rename(draft.with_name("a.jpg"))}
    assert watching.run(changes, until_s=60) == [("a.jpg", jpeg)]


def test_a_time_that_is_set_at_the_end_of_an_upload_does_not_make_it_two(watching, jpeg):
    path = watching.folder / "a.jpg"
    path.write_bytes(jpeg)
    assert watching.run({0.5: lambda: os.utime(path, (5, 5))}) == [("a.jpg", jpeg)]


def test_a_file_that_is_overwritten_is_read_again_and_remembered_once(watching, jpeg, tmp_path):
    path, green = watching.folder / "a.jpg", paint(tmp_path / "green.jpg", GREEN).read_bytes()
    path.write_bytes(jpeg)
    os.utime(path, (5, 5))
    assert watching.run({5: write(path, green)}) == [("a.jpg", jpeg), ("a.jpg", green)]
    assert len(watching.progress.watched) == 8


def test_a_picture_that_is_overwritten_all_the_time_is_still_read(watching, jpeg):
    path = watching.folder / "now.jpg"
    changes = {n / 4: write(path, jpeg + b" " * n) for n in range(1, 50)}
    assert len(watching.run(changes)) >= 3


def test_a_deleted_file_is_forgotten_and_so_read_again_if_it_comes_back(watching, jpeg, tmp_path):
    path, away = watching.folder / "a.jpg", tmp_path / "away"
    path.write_bytes(jpeg)
    changes = {4: lambda: path.rename(away), 8: lambda: away.rename(path), 15: path.unlink}
    assert watching.run(changes, until_s=20) == [("a.jpg", jpeg)] * 2
    assert not watching.progress.watched


def test_a_share_that_is_not_yet_mounted_is_not_forgotten(watching, jpeg, tmp_path):
    path = watching.folder / "a.jpg"
    path.write_bytes(jpeg)
    watching.run()
    away = path.rename(tmp_path / "away")
    assert watching.run({5: lambda: away.rename(path)}) == []


def test_a_file_that_never_becomes_whole_gets_one_error(watching, jpeg):
    (watching.folder / "cut.jpg").write_bytes(jpeg[:-10])
    (watching.folder / "empty.png").touch()
    (watching.folder / "gone.jpg").write_bytes(jpeg[:-10])
    (watching.folder / "link.jpg").symlink_to("nowhere")
    errors = watching.run({10: (watching.folder / "gone.jpg").unlink}, until_s=200)
    assert [name for name, _ in errors] == ["cut.jpg", "empty.png", "link.jpg"]
    assert "cut short" in errors[0][1]
    assert "No such file" in errors[2][1]
    assert watch.GIVE_UP_S < min(watching.times_s) <= max(watching.times_s) < watch.GIVE_UP_S + 5


def test_one_picture_can_be_watched(watching, jpeg):
    path = watching.folder = watching.folder / "a.jpg"
    path.write_bytes(jpeg)
    path.with_name("other.jpg").write_bytes(jpeg)
    assert watching.run({5: write(path, jpeg + b" ")}) == [("a.jpg", jpeg), ("a.jpg", jpeg + b" ")]


def test_a_large_folder_is_seldom_scanned_yet_an_arrival_is_soon_read(watching, jpeg):
    watching.scan_cost_s = 1.0
    watching.run({100: write(watching.folder / "a.jpg", jpeg)}, until_s=600)
    assert watching.times_s == [pytest.approx(101, abs=1)]
    assert watching.scans <= 5
