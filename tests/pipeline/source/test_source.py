import contextlib
import itertools
import runpy
import subprocess
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from placerd.pipeline.client import Client
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.protocol.source_messages import (
    SourceDropped,
    SourceFailed,
    SourceResult,
    SourceSettings,
    SourceStep,
)
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.pipeline.source.frames import SourceError, newest, paced, thinned
from placerd.pipeline.source.source import Source
from placerd.pipeline.source.video import video_frames
from tests.support.cameras import RtspCamera
from tests.support.sources import (
    BLUE,
    GREEN,
    RED,
    colour_model,
    paint,
    source_on,
    write_video,
)
from tests.support.system import free_port
from tests.support.waiting import wait_for
from tests.support.workers import workers


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.txt"
    path.write_text("red\ngreen\nblue\n")
    return path


@pytest.fixture(scope="module")
def worker(tmp_path_factory, labels):
    path = colour_model(tmp_path_factory.mktemp("model") / "colours.onnx")
    with workers() as start:
        rig = start("head", model=path, task=TaskSettings(labels=str(labels)))
        wait_for(lambda: rig.profile)
        yield rig


def events_of(worker, uri, *, most=None, **settings):
    """Run a source in this process, to its end or until it has sent `most` results and failures."""
    events = []

    def send(event):
        if isinstance(event, SourceResult | SourceFailed):
            events.append(event)
        if len(events) == most:
            raise KeyboardInterrupt

    settings = SourceSettings(uri=str(uri), socket_path=worker.socket_path, **settings)
    source = Source(settings, SourceProgress(), send)
    with contextlib.suppress(KeyboardInterrupt):
        source.run()
    return events


def classes(results):
    return [result.result and result.result[0]["class"] for result in results]


def test_a_folder_is_read_once_in_natural_order_and_a_bad_picture_only_fails_itself(
    worker, tmp_path
):
    for name, colour in [("10.png", GREEN), ("2.JPG", RED), ("sub/é #1.webp", BLUE)]:
        paint(tmp_path / name, colour)
    for litter in ("._2.JPG", "notes.txt", "3.jpg"):
        (tmp_path / litter).write_text("not a picture")
    paint(tmp_path / ".thumbnails" / "1.png", RED)
    results = events_of(worker, tmp_path)
    assert [(r.frame, r.name) for r in results] == list(
        enumerate(["2.JPG", "3.jpg", "10.png", "sub/é #1.webp"])
    )
    assert [r.result and r.result[0]["label"] for r in results] == ["red", None, "green", "blue"]
    assert "not a picture" in results[1].error


def test_links_to_folders_are_followed_but_not_in_circles(worker, tmp_path):
    paint(tmp_path / "elsewhere" / "1.png", RED)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "pictures")
    assert [each.name for each in events_of(worker, tmp_path / "pictures")] == ["linked/1.png"]


def test_a_finished_source_stays_alive_so_that_it_is_not_restarted(worker, tmp_path, capfd, caplog):
    caplog.set_level("INFO", "placerd")
    paint(tmp_path / "one.png", BLUE)
    with source_on(worker, tmp_path / "one.png") as source:
        assert classes(source.wait_for_results(1)) == [2]
        process = psutil.Process(source.child.pid)
        wait_for(lambda: "finished" in capfd.readouterr().err)
        wait_for(lambda: process.status() == psutil.STATUS_SLEEPING)


def test_a_loop_keeps_counting(worker, tmp_path):
    paint(tmp_path / "a.png", RED)
    paint(tmp_path / "b.png", GREEN)
    results = events_of(worker, tmp_path.as_uri(), loop=True, most=5)
    assert (classes(results), results[-1].frame) == ([0, 1, 0, 1, 0], 4)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mjpeg")])
def test_a_video_file_gives_every_frame_with_its_position(worker, tmp_path, name, codec):
    results = events_of(worker, write_video(tmp_path / name, [RED, GREEN, BLUE] * 4, codec=codec))
    assert classes(results) == [0, 1, 2] * 4
    assert [r.position_s for r in results] == pytest.approx(np.arange(12) / 25)


@pytest.fixture
def steps(monkeypatch):
    """The source finds a model of another size swapped in. Its questions are noted in the list."""
    describe, steps = Client.describe, []

    def describe_as_if_swapped(client, revision=None):
        steps.append("describe")
        earlier = {} if revision else {"revision": "earlier", "picture_size": [8, 8]}
        return describe(client, revision) | earlier

    monkeypatch.setattr(Client, "describe", describe_as_if_swapped)
    return steps


@pytest.mark.usefixtures("steps")
def test_a_frame_that_was_kept_only_at_the_old_models_size_fails(worker, tmp_path, monkeypatch):
    monkeypatch.setattr("placerd.pipeline.source.source._kept_originals", lambda _: 0)
    (result,) = events_of(worker, write_video(tmp_path / "a.mp4", [GREEN]))
    assert result.result is None
    assert "swapped out" in result.error


def test_after_a_swap_no_wait_for_the_model_counts_as_the_task(
    worker, tmp_path, monkeypatch, steps
):
    stream, results = Client.stream, []

    def noted_stream(client, frames, **options):
        steps.append("stream")
        return stream(client, frames, **options)

    def send(event):
        if isinstance(event, SourceStep) and event.kind == "task":
            steps.append("task")
        elif isinstance(event, SourceResult):
            results.append(event)

    monkeypatch.setattr(Client, "stream", noted_stream)
    video = write_video(tmp_path / "a.mp4", [GREEN])
    settings = SourceSettings(uri=str(video), socket_path=worker.socket_path)
    Source(settings, SourceProgress(), send).run()
    assert steps == ["describe", "stream", "describe", "stream", "task"]
    assert classes(results) == [1]


def test_motion_jpeg_travels_as_jpeg(tmp_path):
    path = write_video(tmp_path / "webcam.avi", [RED], codec="mjpeg")
    (content,) = (frame.load() for frame in video_frames(str(path)))
    assert (content.pixels[:2], content.size) == (b"\xff\xd8", (96, 64))


def test_an_rtsp_camera_drops_and_counts_while_the_worker_stalls_and_is_redialled(worker):
    with (
        RtspCamera(GREEN) as camera,
        source_on(worker, f"rtsp://me:secret@127.0.0.1:{camera.port}/live") as source,
    ):
        source.wait_for_results(3)
        with worker.frozen():
            source.wait_for(SourceDropped, len(source.of(SourceDropped)) + 5)
        camera.hang_up()
        failure = source.wait_for(SourceFailed)[0]
        before = source.events[: source.events.index(failure)]
        results = source.wait_for_results(len(source.of(SourceResult)) + 3)
    delivered = [event.frame for event in before if isinstance(event, SourceResult)]
    dropped = sum(event.frames for event in before if isinstance(event, SourceDropped))
    assert len(delivered) + dropped == delivered[-1] + 1
    assert [r.frame for r in results] == sorted({r.frame for r in results})
    assert set(classes(results)) == {1}
    assert f"rtsp://127.0.0.1:{camera.port}" in failure.error
    assert "secret" not in failure.error


@pytest.mark.parametrize(
    ("loop", "expected"), [(False, [0, 1, "bad", "bad"]), (True, [0, 1, "bad", "bad", 0, 1])]
)
def test_a_video_that_breaks_off_is_tried_once_more_with_no_result_twice(
    worker, tmp_path, monkeypatch, loop, expected
):
    def breaking(*arguments, **options):
        yield from itertools.islice(video_frames(*arguments, **options), 2)
        raise SourceError("bad")

    monkeypatch.setattr("placerd.pipeline.source.video.video_frames", breaking)
    monkeypatch.setattr("placerd.pipeline.source.source.RETRY_DELAYS_S", (0, 0))
    path = write_video(tmp_path / "a.mp4", [RED, GREEN, BLUE])
    events = events_of(worker, path, loop=loop, most=6)
    assert [event.error or event.result[0]["class"] for event in events] == expected


def test_a_source_that_appears_late_is_read_then(worker, tmp_path):
    with source_on(worker, tmp_path / "usb") as source:
        assert "does not exist" in source.wait_for(SourceFailed)[0].error
        paint(tmp_path / "mounting" / "a.png", RED)
        (tmp_path / "mounting").rename(tmp_path / "usb")
        assert classes(source.wait_for_results(1)) == [0]


def test_unusable_sources_say_why(worker, tmp_path, monkeypatch):
    def complaint(uri, **settings):
        return events_of(worker, uri, most=1, **settings)[0].error

    (tmp_path / "text.mp4").write_text("hello")
    assert "holds no pictures" in complaint(tmp_path)
    assert "Invalid data" in complaint(tmp_path / "text.mp4")
    assert "Connection refused" in complaint(f"rtsp://127.0.0.1:{free_port()}/")
    assert "there is no model 'gone'" in complaint(tmp_path, model="gone")
    monkeypatch.delitem(sys.modules, "placerd.pipeline.source.video")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in complaint(tmp_path / "text.mp4")


def test_a_live_source_keeps_only_its_newest_frame_and_then_tells_why_it_ended():
    busy, read_all, drops = threading.Event(), threading.Event(), []

    def camera():
        yield 0
        busy.wait()
        yield from range(1, 10)
        read_all.set()
        raise SourceError("unplugged")

    frames = newest(camera(), on_drop=lambda: drops.append(1))
    assert next(frames) == 0
    busy.set()
    read_all.wait()
    assert (next(frames), len(drops)) == (9, 8)
    with pytest.raises(SourceError, match="unplugged"):
        next(frames)


def test_a_live_source_that_nobody_reads_any_more_lets_go_of_the_camera():
    released = threading.Event()

    def camera():
        try:
            yield from itertools.count()
        finally:
            released.set()

    frames = newest(camera(), on_drop=lambda: None)
    next(frames)
    frames.close()
    wait_for(released.is_set)


def test_max_fps_thins_a_live_stream_to_that_mean_rate():
    arrivals = iter(np.arange(300) / 30)
    assert len(list(thinned(range(300), 12, lambda: next(arrivals)))) == pytest.approx(120, abs=1)


def test_max_fps_paces_files_without_a_burst_after_a_stall(monkeypatch):
    clock = types.SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr("placerd.pipeline.source.frames.time", clock)
    started_s = []
    for work_s in paced([0.1, 5, 0, 0], 2):
        started_s.append(clock.now_s)
        clock.sleep(work_s)
    assert started_s == pytest.approx([0, 0.5, 5.5, 6])


def test_the_source_process_loads_no_model_library_and_its_messages_not_even_pillow():
    check = (
        "import sys, placerd.pipeline.protocol.source_messages; assert 'PIL' not in sys.modules;"
        "import placerd.pipeline.source.source;"
        "assert not {'onnx', 'onnxruntime', 'av'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", check], check=True)


def test_the_picamera2_example_runs_with_a_stand_in_camera(worker, monkeypatch, capsys):
    camera = mock.MagicMock()
    shots = [np.full((240, 320, 3), colour, np.uint8) for colour in (BLUE, RED)]
    camera.Picamera2().__enter__().capture_array.side_effect = [*shots, EOFError]
    monkeypatch.setitem(sys.modules, "picamera2", camera)
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "picamera2_client.py")
    with pytest.raises(EOFError):
        example["main"](worker.socket_path)
    assert capsys.readouterr().out == "class 2\nclass 0\n"
