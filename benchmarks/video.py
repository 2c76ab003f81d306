"""From an H.264 file to results on MQTT, against Ultralytics' `predict(stream=True)`.

Both run the same export of YOLO11n at their default settings, in turns, on all of this machine's
cores. The broker and its subscriber run on those too. Ultralytics publishes and prints nothing.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.pipeline_rounds import compare, interleave, verdict
from tests.support.broker import Listener
from tests.support.clips import Visit, cached_clip, footage, repeated
from tests.support.cluster import Cluster
from tests.support.ultralytics_exports import exported
from tests.support.waiting import wait_for

SIZE, FPS = (1280, 720), 15
TARGET_RATIO = 1.3
WARM_UP_S = 0.5
TOPIC = "placerd/default/a/result"
# `Cluster` changes these for the sake of tests.
DEFAULTS = {"control": {"period_s": None}, "pipeline": {"threads": None}}


def busy_clip():
    """Four seconds in which someone is always walking."""
    visits = [Visit(0, 2, walk_s=2), Visit(2, 4, 0.6, walk_s=2)]
    return cached_clip("busy", lambda: footage(SIZE, seconds=4, fps=FPS, visits=visits), fps=FPS)


def wait_for_engines(node):
    """A board races its engines once for each model, which would take time from any round."""

    def has_settled(status):
        engines = [model["engine"] for model in status["models"].values()]
        return status["ready"] and all(each and not each["is_racing"] for each in engines)

    node.wait_until(has_settled, timeout_s=300)


class Ultralytics(contextlib.AbstractContextManager):
    def __init__(self, model, video):
        python = os.environ.get("PLACERD_EXPORT_PYTHON", sys.executable)
        command = [python, "-P", Path(__file__).with_name("video_rival.py"), model, video]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self.first_rows = np.array(json.loads(self._process.stdout.readline()))
        self.objects = []

    def __exit__(self, *_):
        self._process.communicate()

    def fps(self, seconds):
        print(WARM_UP_S, seconds, file=self._process.stdin)
        fps, objects = json.loads(self._process.stdout.readline())
        self.objects.append(objects)
        return fps


def placerd_fps(node, listener, seconds):
    """By the results' arrival."""
    before = len(listener.messages)
    node.command("start")
    wait_for(lambda: len(listener.messages) > before + 10)
    start_s = time.monotonic() + WARM_UP_S
    time.sleep(WARM_UP_S + seconds)
    arrivals_s = [each.timestamp for each in listener.messages[before:] if each.timestamp > start_s]
    node.command("stop")
    return (len(arrivals_s) - 1) / (arrivals_s[-1] - arrivals_s[0])


def agreement(ours, their_rows):
    """Whether each of our objects is one of theirs. Their default keeps more that overlap."""
    rows = np.array([[*each["box"], each["score"], each["class"]] for each in ours])
    apart = np.abs(rows[:, None] - their_rows)
    nearest = apart[np.arange(len(rows)), apart[..., :4].max(2).argmin(1)]
    box_px, score, other_class = nearest[:, :4].max(), *nearest[:, 4:].max(0)
    return verdict(
        f"the first frame's {len(rows)} objects are Ultralytics' within {box_px:.1f} pixels, "
        f"and their scores within {score:.3f}",
        box_px <= 2 and not other_class,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=4, help="of each contender in a round")
    arguments = parser.parse_args()
    model, seconds = exported("yolo11n-ten"), arguments.seconds

    with Cluster() as cluster, Listener(cluster.broker, TOPIC) as listener:
        # Long enough for a round, even at 500 frames/s.
        length_s = (WARM_UP_S + seconds) * 500 / FPS
        video = repeated(busy_clip(), cluster.folder / "video.mp4", seconds=length_s)
        pipeline = DEFAULTS["pipeline"] | {"model": model}
        node = cluster.node(
            "a",
            board=None,
            control=DEFAULTS["control"],
            pipeline=pipeline,
            source={"uri": video, "loop": True},
        )
        wait_for(lambda: listener.messages)
        node.command("stop")
        with Ultralytics(model, video) as rival:
            wait_for_engines(node)
            print(f"YOLO11n at 320 px on {SIZE[1]}p H.264, {len(os.sched_getaffinity(0))} cores")
            contenders = {
                "placerd": lambda: placerd_fps(node, listener, seconds),
                "Ultralytics": lambda: rival.fps(seconds),
            }
            rates = interleave(contenders, arguments.rounds)
        results = [each["result"] for each in listener.documents(TOPIC)]

    ours, theirs = statistics.mean(map(len, results)), statistics.mean(rival.objects)
    print(f"  objects a frame: placerd {ours:.1f}, Ultralytics {theirs:.1f}")
    agrees = agreement(results[0], rival.first_rows)
    is_faster = compare(rates, "placerd", "Ultralytics", target=TARGET_RATIO)
    return 0 if agrees and is_faster else 1


if __name__ == "__main__":
    sys.exit(main())
