"""What HTTP, Frigate's socket and the live page cost, on a real daemon at its default settings.

The callers, the servers and the worker all share this machine's cores, so each ratio counts the
server's CPU time. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from benchmarks.pipeline_rounds import client_fps, compare, interleave, run_parts, verdict
from placerd.pipeline import Client
from tests.support import resnet
from tests.support.cluster import Cluster
from tests.support.serving import (
    FrigateDetector,
    Http,
    address,
    colour_finder,
    form_request,
    saved,
    server_process,
    tensor_request,
)
from tests.support.ultralytics_exports import SIDE, exported

CALLERS = 8
WARM_UP_S = 0.3
CAMERAS, CAMERA_FPS = 4, 5
# As in the page's script.
POLL_S = 0.5


def photograph(size):
    return Image.open(resnet.coffee_picture()).convert("RGB").resize(size)


@contextlib.contextmanager
def running(make_sections):
    with Cluster() as cluster:
        sections = make_sections(cluster.folder)
        listens = {"http": {"listen": address()}, "frigate": {"listen": address()}}
        node = cluster.node("pi", board=None, control={"period_s": 1.0}, **listens, **sections)
        yield node, Http(listens["http"]["listen"]).wait()


def yolo(_folder):
    return {"pipeline": {"model": exported("yolo11n-ten"), "threads": "auto"}}


def http_fps(server, path, body, headers, seconds):
    """Each caller keeps its connection, and sends a frame as soon as it has read the last reply."""
    start_s = time.perf_counter() + WARM_UP_S

    def call(_):
        ends_s = []
        with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
            while time.perf_counter() < start_s + seconds:
                connection.request("POST", path, body, headers)
                reply = connection.getresponse()
                content = reply.read()
                assert reply.status == 200, content
                ends_s.append(time.perf_counter())
        return ends_s

    with ThreadPoolExecutor(CALLERS) as pool:
        ends_s = sorted(itertools.chain(*pool.map(call, range(CALLERS))))
    # Later, the callers no longer send, and their last frames would look cheap.
    steady_s = [end_s for end_s in ends_s if start_s <= end_s <= start_s + seconds]
    return (len(steady_s) - 1) / (steady_s[-1] - steady_s[0])


def rate(options):
    """YOLO11n over HTTP against `Client`. Only over HTTP are a JPEG's boxes decoded as well."""
    pixels = np.asarray(photograph((SIDE, SIDE)))
    tensors = {"images": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / np.float32(255))}
    jpeg, seconds = saved(photograph((1280, 720)), "JPEG", quality=85), options.seconds
    infer = ("/v2/models/default/infer", *tensor_request(tensors))
    detect = ("/v1/vision/detection", *form_request(image=jpeg))
    with running(yolo) as (node, server):
        client_fps(node.socket, [tensors], seconds=options.settle_s)
        contenders = {
            "tensors, HTTP": lambda: http_fps(server, *infer, seconds),
            "tensors, Client": lambda: client_fps(node.socket, [tensors], seconds=seconds),
            "720p JPEG, HTTP": lambda: http_fps(server, *detect, seconds),
            "720p JPEG, Client": lambda: client_fps(node.socket, [jpeg], seconds=seconds),
        }
        rates = interleave(contenders, options.rounds)
    kinds = ("tensors", "720p JPEG")
    return [compare(rates, f"{kind}, HTTP", f"{kind}, Client", target=0.85) for kind in kinds]


def frigate(options):
    """One frame at a time through Frigate's socket, against the same pixels through `Client`."""
    pixels = np.asarray(photograph((SIDE, SIDE)))
    with (
        running(yolo) as (node, _),
        Client(node.socket) as client,
        FrigateDetector(node.config["frigate"]["listen"]) as detector,
    ):
        client_fps(node.socket, [pixels], seconds=options.settle_s)
        calls = {
            "zmq": lambda: detector.detect(pixels[None]),
            "Client": lambda: client.infer(pixels),
        }
        assert calls["zmq"]().any()
        times_ms = {name: [] for name in calls}
        for name, call in 10 * options.rounds * list(calls.items()):
            started_s = time.perf_counter()
            call()
            times_ms[name].append(1000 * (time.perf_counter() - started_s))
    ours, theirs = map(statistics.median, times_ms.values())
    figure = f"zmq adds {ours - theirs:.2f} ms to a median of {theirs:.1f} ms, target 3"
    return [verdict(figure, ours - theirs <= 3)]


def cameras(folder):
    """A small model, so that the cameras' frames leave the cores idle and the readings steady."""
    picture = np.asarray(photograph((1280, 720)))
    with av.open(folder / "camera.mp4", "w") as video:
        stream = video.add_stream("libx264", rate=CAMERA_FPS, width=1280, height=720)
        for step in range(10):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 8 * step, 1))))
        video.mux(stream.encode())
    camera = {"uri": folder / "camera.mp4", "loop": True, "max_fps": CAMERA_FPS}
    return {
        "pipeline": {"model": colour_finder(folder / "finder.onnx", size=(SIDE, SIDE))},
        "sources": {f"camera{number}": dict(camera) for number in range(CAMERAS)},
    }


def cpu_s_by_thread(node):
    daemon = psutil.Process(node.process.pid)
    return {
        (process.pid, task.name): int((task / "schedstat").read_text().split()[0]) / 1e9
        for process in (daemon, *daemon.children())
        for task in Path(f"/proc/{process.pid}/task").iterdir()
    }


def shares_by_thread(node, activity, seconds):
    before, started_s = cpu_s_by_thread(node), time.monotonic()
    activity(started_s + seconds)
    after, elapsed_s = cpu_s_by_thread(node), time.monotonic() - started_s
    return {thread: (cpu_s - before.get(thread, 0)) / elapsed_s for thread, cpu_s in after.items()}


def page(options):
    """Four 720p cameras. The page's cost is that of the threads which sleep while it is closed."""
    pictures = []

    def look(until_s):
        have, since_s = {}, -1
        while time.monotonic() < until_s:
            state = server.ask(f"/page/state?since_s={since_s}&have={','.join(have.values())}").json
            have |= {name: picture["serial"] for name, picture in state["pictures"].items()}
            since_s = state["now_s"]
            pictures.extend(state["pictures"])
            time.sleep(POLL_S)

    with running(cameras) as (node, server):
        node.wait_until(lambda s: all(c["frames"]["published"] for c in s["sources"].values()))
        look(time.monotonic() + options.settle_s)
        pictures.clear()
        seconds, pid = options.rounds * options.seconds, server_process(node).pid
        looking = shares_by_thread(node, look, seconds)
        closed = shares_by_thread(node, lambda _: time.sleep(seconds), seconds)
    share = sum(s for thread, s in looking.items() if thread[0] == pid or not closed.get(thread))
    idle_share = sum(s for thread, s in closed.items() if thread[0] == pid)
    print(
        f"  each camera's picture is renewed {len(pictures) / CAMERAS / seconds:.1f} times a second"
    )
    return [
        verdict(f"an open page takes {share:.1%} of a core, target 5%", share < 0.05),
        verdict(f"with it closed, the server takes {idle_share:.3%}, target 0", idle_share < 1e-4),
    ]


PARTS = {part.__name__: part for part in (rate, frigate, page)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=1.0, help="of one contender in one round")
    parser.add_argument("--settle-s", type=float, default=20.0, help="of load before measuring")
    options = parser.parse_args()
    return run_parts(PARTS, options)


if __name__ == "__main__":
    sys.exit(main())
