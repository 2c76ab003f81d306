import io

import pytest
from rich.console import Console

from placerd.demo.record import SecondCamera
from placerd.demo.story import CHAPTERS
from placerd.demo.view import LiveView, screen_on
from tests.demo.moments import moment, record_of


def drawn(record, width=80, height=24):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(LiveView(record))
    return console.file.getvalue()


@pytest.mark.parametrize(("width", "height"), [(200, 50), (80, 24), (60, 20), (40, 20)])
def test_the_view_fits_the_terminal_and_keeps_every_reading(width, height):
    moments = [moment(second) for second in range(60)]
    text = drawn(record_of(*moments, moment(60, split=9, peer_mhz=900)), width, height)
    assert len(text.splitlines()) < height
    assert max(map(len, text.splitlines())) <= width
    for reading in ("virtual", "30.0", "97 Mbit/s", "9 of 12", "71 °C", "900 MHz", "fan stops"):
        assert reading in text


def test_the_charts_grow_with_the_story():
    def chart_length(elapsed_s):
        text = drawn(record_of(moment(0), moment(elapsed_s)), width=127)
        [line] = [line for line in text.splitlines() if line.startswith("peer clock")]
        return len(line.split()[-1])

    assert (chart_length(45), chart_length(89.9)) == (51, 100)


def test_during_the_burst_the_view_shows_who_computes_the_peers_frames():
    second = SecondCamera(fps=25.5, helped_ratio=0.3, plan=moment(0, split=2).status.plan)
    text = drawn(record_of(moment(0), moment(80, second=second)))
    assert all(part in text for part in ("25.5", "the head does 30%", "peer 2:12"))


def test_the_view_survives_a_lost_peer_and_a_missing_plan():
    assert "unknown" in drawn(record_of(moment(0, peers=(), plan=None, model=None)))


def test_a_file_name_is_shown_as_text():
    assert r"[red]\x1b[2J.onnx" in drawn(record_of(moment(0), model_name="[red]\x1b[2J.onnx"))


def test_a_pipe_gets_plain_lines_that_tell_the_whole_story():
    console, record = Console(file=io.StringIO(), width=20), record_of()
    with screen_on(console) as show:
        for tick in range(360):
            record.moments.append(moment(tick / 4))
            show(record)
    lines = console.file.getvalue().splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert [line for line in lines[1:] if "frames/s" not in line] == [c.caption for c in CHAPTERS]
    assert len(lines) < 40
