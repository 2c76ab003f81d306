import os
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.pipeline.source import folder
from placerd.pipeline.source.folder import Listing, picture_frames
from placerd.pipeline.source.frames import SourceError
from tests.support.sources import RED, paint


def natural(name):
    parts = re.findall(rb"(\D*)(\d*)", name)
    return [(text, int(digits or -1)) for text, digits in parts], name


@given(st.lists(st.text("01279aB-. /é", max_size=6).map(str.encode), max_size=40))
def test_a_listing_is_in_natural_order_across_its_runs(names):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder, "_RUN_ENTRIES", 7)
        patch.setattr(folder, "_BLOCK_ENTRIES", 3)
        listing = Listing((name, b"") for name in names)
    assert [name for name, _ in listing] == sorted(names, key=natural)


def test_a_listing_holds_less_than_its_names():
    tracemalloc.start()
    try:
        listing = Listing((b"camera-garden-2026-01-%09d.jpg" % n, b"") for n in range(20_000))
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert listing
    assert held_bytes < 20_000 * 35


def test_it_goes_on_after_a_mark_even_if_that_file_has_gone(tmp_path):
    for name in ("1.png", "02.png", "2.png", "10.png", os.fsdecode(b"\xff.png")):
        paint(tmp_path / name, RED)
    marks = [frame.mark for frame in picture_frames(tmp_path)]
    (tmp_path / "02.png").unlink()
    rest = list(picture_frames(tmp_path, after=marks[1]))
    assert [frame.name for frame in rest] == ["2.png", "10.png", "\ufffd.png"]
    assert rest[-1].load().size == (40, 30)
    assert not list(picture_frames(tmp_path, after=marks[-1]))


def test_what_cannot_be_read_gets_an_error_in_its_turn(tmp_path, monkeypatch):
    for name in ("a.png", "b/hidden from us.png", "z.png"):
        paint(tmp_path / name, RED)
    (tmp_path / "c.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "d.png")
    scandir = os.scandir

    def refusing(path):  # Root may read anything.
        if path.endswith(b"/b/"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    frames = {frame.name: frame for frame in picture_frames(tmp_path)}
    assert list(frames) == ["a.png", "b/", "c.png", "d.png", "z.png"]
    for name, cause in {"b/": "denied", "c.png": "No such file", "d.png": "not a file"}.items():
        with pytest.raises(SourceError, match=cause):
            frames[name].load()
