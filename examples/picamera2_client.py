"""Classify what a Raspberry Pi camera module sees, through the placerd daemon on this board.

Camera modules need libcamera, so `source.uri` cannot read them. Picamera2 comes from apt, and the
environment that runs this must be able to see it:

    sudo apt install python3-picamera2
    python3 -m venv --system-site-packages camera && camera/bin/pip install --no-deps .
    camera/bin/python examples/picamera2_client.py
"""

import sys

from picamera2 import Picamera2

from placerd.pipeline import Client


def frames(camera):
    while True:
        yield camera.capture_array()


def main(socket_path="/run/placerd/placerd.sock"):
    with Picamera2() as camera, Client(socket_path) as client:
        # libcamera names formats backwards: "BGR888" gives each pixel as red, green, blue.
        # With no queue, a capture waits for a fresh frame instead of returning a stale one.
        picture = {"size": (320, 240), "format": "BGR888"}
        camera.configure(camera.create_video_configuration(main=picture, queue=False))
        camera.start()
        for outputs in client.stream(frames(camera)):
            scores = next(iter(outputs.values()))
            print("class", scores.argmax(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
