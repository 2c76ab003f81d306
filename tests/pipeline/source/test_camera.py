import contextlib
import errno
import itertools
import sys
import types

import av
import numpy as np
import pytest

from placerd.pipeline.model.picture_files import open_picture
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.source_messages import CameraSettings, SourceSettings
from placerd.pipeline.source import camera as camera_module
from placerd.pipeline.source import connection, video
from placerd.pipeline.source.camera import Camera
from placerd.pipeline.source.frames import SourceError
from tests.support.cameras import (
    HttpCamera,
    RtspCamera,
    camera_whose_video_stops,
    motion_jpeg_camera,
    picture,
    snapshot_camera,
)
from tests.support.sources import write_video
from tests.support.system import free_port

GREEN = (0, 200, 0)
MULTIPART = "multipart/x-mixed-replace;boundary=edge"


def frames_of(uri, max_fps=None, **camera):
    settings = SourceSettings(
        uri=uri, socket_path="", max_fps=max_fps, camera=CameraSettings(**camera)
    )
    return Camera(settings).frames()


def assert_green(uri, count=3, **settings):
    with contextlib.closing(frames_of(uri, **settings)) as frames:
        for _ in range(count):
            content = next(frames).load().for_model((32, 32), Preprocessing())
            pixels = content.pixels
            array = np.frombuffer(pixels, np.uint8) if isinstance(pixels, bytes) else pixels
            assert content.size == (96, 64)
            assert open_picture(array).getpixel((9, 9)) == pytest.approx(GREEN, abs=6)


def failure(uri, **settings):
    with pytest.raises(SourceError) as caught:
        list(itertools.islice(frames_of(uri, **settings), 1000))
    return f"{caught.value} {caught.value.fix}"


@pytest.fixture
def clock(monkeypatch):
    """Time as the pacing sees it, which passes only by sleeping."""
    clock = types.SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(camera_module, "time", clock)
    return clock


@pytest.mark.parametrize(("max_fps", "period_s"), [(5, 0.2), (0.2, 5), (0.01, 100), (None, 0.5)])
def test_a_snapshot_is_fetched_anew_at_max_fps(clock, max_fps, period_s):
    with snapshot_camera(GREEN) as camera:
        assert_green(f"http://127.0.0.1:{camera.port}/snap.jpg", 4, max_fps=max_fps)
    assert (camera.requests, clock.now_s) == (4, pytest.approx(3 * period_s))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
def test_a_snapshot_needs_no_suffix(clock, kind):
    with snapshot_camera(GREEN, kind) as camera:
        assert_green(f"HTTP://127.0.0.1:{camera.port}/cgi-bin/api.cgi?cmd=Snap")


def test_a_snapshot_of_unstated_length_is_fetched_twice_at_most_once(clock):
    # FFmpeg goes by the suffix once a picture is longer than what it probes.
    jpeg = picture(GREEN)
    jpeg = jpeg[:2] + b"\xff\xfe\x40\x02" + b" " * 0x4000 + jpeg[2:]
    with HttpCamera("image/jpeg", lambda: [jpeg], chunked=True) as camera:
        assert_green(f"http://127.0.0.1:{camera.port}/snap.jpg", 4)
    assert camera.requests <= 5  # Newer FFmpeg reads it the first time too.


@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.parametrize(
    ("password", "typed"),
    [(text, text) for text in ("Wal#dog", "W?l", "W/l", "W@l", "Wal%nut", "W l+:", "12#W@l#?/")]
    + [("W#%41", "W%23%2541")],
)
def test_a_password_with_symbols_works(clock, password, typed, digest):
    with snapshot_camera(GREEN, login=f"admin:{password}", digest=digest) as camera:
        assert_green(f"http://admin:{typed}@127.0.0.1:{camera.port}/snap.jpg", 2)


@pytest.mark.parametrize("digest", [False, True])
def test_an_rtsp_password_with_a_hash_works_and_tcp_is_preferred(digest):
    with RtspCamera(GREEN, login="admin:Wal#nut", digest=digest) as camera:
        assert_green(f"rtsp://admin:Wal#nut@127.0.0.1:{camera.port}/live")
    assert "TCP" in camera.transport


@pytest.mark.parametrize("tcp_refusal", [461, 200, 400, 501])
def test_an_rtsp_camera_that_has_only_udp_is_read(tcp_refusal):
    with RtspCamera(GREEN, tcp_refusal=tcp_refusal) as camera:
        assert_green(f"rtsp://127.0.0.1:{camera.port}/live")


@pytest.mark.parametrize("boundary_first", [True, False], ids=["by the rules", "ESP32"])
def test_motion_jpeg_starts_within_a_few_frames(boundary_first):
    with motion_jpeg_camera(GREEN, boundary_first=boundary_first, gap_s=0.3) as camera:
        assert_green(f"http://127.0.0.1:{camera.port}/stream", first_frame_timeout_s=5)


@pytest.mark.parametrize(
    "part",
    [
        b"--edge\r\nContent-Length: %(length)d\r\n\r\n%(jpeg)b\r\n",
        b"--edge\r\nContent-Type: image/jpg\r\n\r\n%(jpeg)b\r\n",
        b"--edge\r\nContent-Type: text/plain\r\n\r\nmotion\r\n--edge\r\n\r\n%(jpeg)b\r\n",
    ],
    ids=["no type", "misspelt type", "text between"],
)
def test_motion_jpeg_is_read_whatever_stands_between_its_pictures(part):
    parts = itertools.repeat(part % {b"length": len(picture(GREEN)), b"jpeg": picture(GREEN)})
    with HttpCamera(MULTIPART, lambda: parts, gap_s=0.002, chunked=True) as camera:
        assert_green(f"http://127.0.0.1:{camera.port}/stream")


def test_a_camera_that_stayed_silent_is_opened_in_another_way_next_time():
    parts = itertools.repeat(b"--edge\nContent-Type: image/jpeg\n\n%b\n" % picture(GREEN))
    with HttpCamera(MULTIPART, lambda: parts, gap_s=0.01) as server:
        uri, patience = f"http://127.0.0.1:{server.port}", CameraSettings(first_frame_timeout_s=1)
        camera = Camera(SourceSettings(uri=uri, socket_path="", camera=patience))
        with pytest.raises(SourceError, match="no picture in 1 s"):
            next(camera.frames())
        assert next(camera.frames()).load().size == (96, 64)


def test_a_flood_is_read_no_faster_than_a_camera_could_be(clock, monkeypatch):
    monkeypatch.setattr("placerd.pipeline.source.frames.time", clock)
    with motion_jpeg_camera(GREEN, gap_s=0) as camera:
        assert len(list(itertools.islice(frames_of(f"http://127.0.0.1:{camera.port}"), 600))) == 600
    assert clock.now_s == pytest.approx(600 / 120 - camera_module.CATCH_UP_S, abs=0.02)


@pytest.mark.parametrize(("scheme", "make"), [("rtsp", RtspCamera), ("http", motion_jpeg_camera)])
def test_a_camera_may_take_longer_to_start_than_it_may_later_be_silent(monkeypatch, scheme, make):
    monkeypatch.setattr(connection, "MAX_SILENCE_S", 1.5)
    with make(GREEN, start_s=2.5) as camera:
        uri = f"{scheme}://127.0.0.1:{camera.port}/live"
        assert_green(uri, 1)
        camera.start_s = 60
        assert "raise source.first_frame_timeout_s" in failure(uri, first_frame_timeout_s=0.5)


def test_video_that_stops_is_noticed_though_the_sound_goes_on(monkeypatch):
    monkeypatch.setattr(connection, "MAX_SILENCE_S", 1.0)
    with camera_whose_video_stops() as camera:
        assert "fell silent" in failure(f"http://127.0.0.1:{camera.port}")


def test_a_stream_that_ends_is_no_snapshot():
    with motion_jpeg_camera(GREEN) as camera:
        parts = list(itertools.islice(camera.body(), 3))
        camera.body = lambda: parts
        assert "ended" in failure(f"http://127.0.0.1:{camera.port}")


def test_a_web_page_is_no_camera():
    with HttpCamera("text/html", lambda: [b"<html>Please log in</html>"]) as camera:
        assert "not that of its web page" in failure(f"http://127.0.0.1:{camera.port}/")


def test_failures_say_what_to_do_and_neither_they_nor_ffmpeg_show_the_password(capfd, caplog):
    caplog.set_level("DEBUG")
    closed = f"127.0.0.1:{free_port()}"
    with RtspCamera(GREEN, login="a:b") as rtsp, snapshot_camera(GREEN, login="a:b") as http:
        complaints = {
            f"rtsp://admin:Walnut%41@127.0.0.1:{rtsp.port}/": "Check the user and the password",
            f"http://admin:Walnut@127.0.0.1:{http.port}/": "401",
            f"http://{closed}/flv?user=admin&password=Walnut@Quince": f"http://{closed}: Conn",
            f"rtsp://{closed}/user=admin_password=Walnut_channel=1.sdp": "Connection refused",
            f"rtsp:/admin:Walnut@{closed}/live": "mistyped",
            f"rtps://admin:Walnut@{closed}/live": "Protocol not found",
        }
        said = [failure(uri) for uri in complaints]
    for text, expected in zip(said, complaints.values(), strict=True):
        assert expected in text
        assert ("%23" in text) != ("Connection refused" in text)
    everything = "".join([*said, *capfd.readouterr(), caplog.text])
    assert "Walnut" not in everything
    assert "Quince" not in everything


@pytest.fixture
def v4l2(tmp_path, monkeypatch):
    """A video file in the place of the device, and what FFmpeg was asked for."""
    path = str(write_video(str(tmp_path / "video0.avi"), [GREEN] * 3, codec="mjpeg"))
    device = types.SimpleNamespace(path=path, asked=None, error=None)

    def open_video(url, demuxer, options, _):
        device.asked = (demuxer, options)
        if device.error:
            raise av.FFmpegError(device.error, "no")
        return video.open_video(url)

    monkeypatch.setattr(connection, "open_video", open_video)
    for module in (camera_module, connection):
        monkeypatch.setattr(module, "is_camera", lambda uri: True)
    return device


def test_a_v4l2_camera_is_asked_for_its_format_and_size(v4l2, caplog):
    assert_green(v4l2.path)
    assert v4l2.asked == ("v4l2", {})
    assert_green(v4l2.path, camera_format="MJPG", camera_size="1280x720")
    assert v4l2.asked == ("v4l2", {"input_format": "mjpeg", "video_size": "1280x720"})
    assert caplog.messages == [f"{v4l2.path} gives 96x64, not the camera_size 1280x720"]


def test_a_v4l2_camera_that_cannot_be_opened_says_what_to_do(v4l2):
    fixes = {
        errno.EACCES: "install --camera",
        errno.EBUSY: "other program",
        errno.EINVAL: "v4l2-ctl",
    }
    for v4l2.error, fix in fixes.items():
        assert fix in failure(v4l2.path)
    assert "does not exist" in failure(f"{v4l2.path}.gone")


def test_without_pyav_a_camera_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, connection.__name__)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in failure(f"rtsp://127.0.0.1:{free_port()}/")
