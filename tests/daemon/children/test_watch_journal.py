import random

import pytest

from placerd.daemon.children.watch_journal import HEADER, SLACK_BYTES, WatchJournal

A, B, C = b"AAAAAAAA", b"B\0\0\0\0\0\0\0", b"+-+-\n+-+"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sources" / "default.watched"


def stored(path):
    marks = WatchJournal(path).load()
    return {marks[at : at + 8] for at in range(0, len(marks), 8)}


def store(path, *marks):
    journal = WatchJournal(path)
    journal.load()
    for mark in marks:
        journal.add(mark)
    journal.flush()
    return journal


def test_version_1_is_read(path):
    path.parent.mkdir()
    path.write_bytes(b"placerd watched files 1\n+%b+%b-%b+%b-%b+%b" % (A, B, A, C, B, B))
    assert stored(path) == {B, C}


def test_it_only_appends_and_writes_nothing_while_nothing_happens(path):
    journal = store(path, A, B)
    before, status = path.read_bytes(), path.stat()
    journal.flush()
    assert path.stat().st_mtime_ns == status.st_mtime_ns
    journal.add(C)
    journal.remove(A)
    journal.flush()
    assert (path.read_bytes(), path.stat().st_ino) == (before + b"+%b-%b" % (C, A), status.st_ino)
    assert stored(path) == {B, C}


def test_files_that_come_and_go_do_not_make_it_grow(path):
    journal, generator = store(path, A), random.Random(0)
    for _ in range(100):
        marks = [generator.randbytes(8) for _ in range(200)]
        for mark in marks:
            journal.add(mark)
        journal.remove(b"".join(marks))
        journal.flush()
        assert path.stat().st_size < SLACK_BYTES + 100
    assert stored(path) == {A}


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (b"", set()),
        (b"\0" * 4096, set()),
        (b"placerd watched files 2\n+" + A, set()),
        (HEADER + b"+" + A + b"+BB", {A}),
        (HEADER + b"\0" * 90 + b"+" + A, {A}),
    ],
)
def test_damage_costs_only_what_it_hit(path, content, kept):
    path.parent.mkdir()
    path.write_bytes(content)
    store(path, C)
    assert stored(path) == kept | {C}


def test_a_file_that_cannot_be_written_is_logged_once_and_tried_again(path, caplog):
    path.parent.touch()
    journal = store(path, A)
    journal.add(B)
    journal.flush()
    assert caplog.text.count("cannot write") == 1
    path.parent.unlink()
    journal.add(C)
    journal.flush()
    assert C in stored(path)
