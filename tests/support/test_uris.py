import random

import pytest

from placerd.support.uris import is_address, read_address, shown
from tests.support.addresses import SECRET_WORDS, typed_addresses


def test_no_piece_of_a_password_is_shown_however_the_address_is_typed():
    for uri in typed_addresses(random.Random(0), 20_000):
        said = shown(uri) + shown(uri, outline=True)
        assert not any(word in said for word in SECRET_WORDS), uri


@pytest.mark.parametrize(
    ("uri", "short", "outline"),
    [
        ("rtsp://cam.local/stream1", "rtsp://cam.local", "rtsp://cam.local/stream1"),
        ("rtsp://me:s@cret@cam:554/live?pw=1", "rtsp://cam:554", "rtsp://***@cam:554/live?***"),
        ("rtsp://cam:554/user=me&password=x", "rtsp://cam:554", "rtsp://cam:554/***"),
        ("rtsps://10.0.0.2:7441/a8Xk2", "rtsps://10.0.0.2:7441", "rtsps://10.0.0.2:7441/***"),
        ("http://[::1]:81?pw=a@b", "http://[::1]:81", "http://[::1]:81?***"),
        ("rtsp://me:s@c/ret@cam:554/a", "rtsp://***", "rtsp://***@***/***"),
        ("rtsp://admin:12345/live", "rtsp://admin:***", "rtsp://admin:***/live"),
        ("rtsp:/admin:secret@cam/live", "rtsp:/***", "rtsp:/***"),
    ],
)
def test_what_is_surely_no_password_is_shown(uri, short, outline):
    assert (shown(uri), shown(uri, outline=True)) == (short, outline)


@pytest.mark.parametrize(
    "path",
    ["/dev/video0", "/srv/logo@2x", "/srv/day=1/10:00.mp4", "file:///srv/a%20b", "my.pictures/a"],
)
def test_a_path_is_no_address(path):
    assert not is_address(path)
    assert shown(path) == path


@pytest.mark.parametrize(
    "uri",
    [
        "http://cam:80/flv?user=admin&password=Walnut@Quince",
        "rtsp://me:a@b%40c@cam/live?x=1#y",
        "udp://@239.0.0.1:1234",
        "udp://:1234",
        "srt://cam:9000?passphrase=a/b",
        "cache:http://cam/clip.mp4",
    ],
)
def test_a_right_address_is_opened_as_it_is(uri):
    assert read_address(uri).url == uri


@pytest.mark.parametrize(
    "uri", ["rtsp://me:a/b@c/d@cam/", "http://cam:8o/?password=a@b", "rtsp://me:secret/live"]
)
def test_no_host_is_guessed(uri):
    assert read_address(uri) is None
