"""What two heads gain by lending each other their spare time. Each has one core, with its camera.

A camera offers frames at a set rate, and drops one that is still unsent when the next is due. Its
rate is given in multiples of what its board does alone, which is measured first, with the same
daemons and `cluster.peers: []`.
"""

import argparse
import collections
import contextlib
import itertools
import os
import threading
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.pipeline_testbed import describe
from placerd.core.observation import Observation
from placerd.core.plan import Route
from placerd.pipeline import Client
from tests.support import resnet
from tests.support.cluster import Cluster, usable_peers
from tests.support.models import tiny_cnn

CORES = sorted(os.sched_getaffinity(0))
HEAVY, LIGHT = 1.5, 0.2
ENOUGH_RATIO = 0.93
# Any head can keep up with fewer frames than this.
FLOOD_FPS = 2000
SETTLE_S = 5
STEADY_RATIO = 1.03


class Camera:
    def __init__(self, head, core):
        self.head, self.alone_fps = head, None
        self._fps = 1.0
        self._due_s, self._results = [], []
        self._stopped = False
        self._thread = threading.Thread(target=self._run, args=(head, core), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped = True
        self._thread.join()

    def offer(self, ratio):
        self._fps = ratio * self.alone_fps if ratio else FLOOD_FPS

    def latencies_ms(self, start_s, end_s):
        """Of the delivered frames that were due in that time."""
        return [1000 * (done - due) for due, done in self._results if start_s <= due < end_s]

    def fps(self, start_s, end_s):
        return len(self.latencies_ms(start_s, end_s)) / (end_s - start_s)

    def delivered_ratio(self, start_s, end_s):
        offered = sum(start_s <= due_s < end_s for due_s in self._due_s)
        return len(self.latencies_ms(start_s, end_s)) / offered

    def _frames(self, frame, sent):
        due_s = time.monotonic()
        while not self._stopped:
            due_s, period_s = due_s + 1 / self._fps, 1 / self._fps
            self._due_s.append(due_s)
            if (wait_s := due_s - time.monotonic()) > -period_s:
                time.sleep(max(0, wait_s))
                sent.append(due_s)
                yield frame

    def _run(self, head, core):
        os.sched_setaffinity(0, [core])
        with Client(head.socket) as client:
            (spec,) = client.describe()["inputs"]
            pixels = np.random.default_rng(0).random(spec["shape"], np.float32)
            sent = collections.deque()
            for _ in client.stream(self._frames({spec["name"]: pixels}, sent)):
                self._results.append((sent.popleft(), time.monotonic()))


def run(cameras, ratios, seconds, *, each_second=lambda: None):
    """Offer these loads, or all that is taken for None. Returns when that began and ended."""
    for camera, ratio in zip(cameras, ratios, strict=True):
        camera.offer(ratio)
    start_s = time.monotonic()
    for second in range(seconds):
        time.sleep(max(0, start_s + second + 1 - time.monotonic()))
        each_second()
    end_s = time.monotonic()
    time.sleep(0.5)  # For the last frames to return.
    return start_s, end_s


def allow_peers(heads, peers):
    for head in heads:
        head.wait_until()
        head.configure(cluster={"peers": peers})
        head.command("reload")

    def is_ready(status):
        engines = [status["models"]["default"]["engine"], *status["served_engines"].values()]
        is_racing = any(not engine or engine["is_racing"] for engine in engines)
        is_joined = all(
            bool(each) == (peers is None) for each in (usable_peers(status), status["guests"])
        )
        return status["plan"] and is_joined and not is_racing

    for head in heads:
        head.wait_until(is_ready, timeout_s=300)


def routes_of(head):
    return msgspec.convert(head.status()["plan"]["routes"], tuple[Route, ...])


def show_plans(plans):
    """`plans` has one head's routes at the end of each second."""
    cuts = [{route.stages for route in routes} for routes in plans]
    changes = [sum(a != b for a, b in itertools.pairwise(each)) for each in (cuts, plans)]
    print(f"    {describe(plans[-1])}; {changes[0]} changes of routes, {changes[1]} of any kind")


def p95_ms(camera, start_s, end_s):
    return np.percentile(camera.latencies_ms(start_s, end_s), 95)


def help_came_after_s(camera, start_s, end_s):
    """The end of the first second in which enough frames were delivered."""
    for delay_s in np.arange(1, end_s - start_s, 0.25):
        if camera.delivered_ratio(start_s + delay_s - 1, start_s + delay_s) >= ENOUGH_RATIO:
            return delay_s
    return np.inf


def measure_alone(cameras, seconds):
    """A new daemon may time its model again, so wait until neither rate is still rising."""
    before, rates = np.zeros(2), np.ones(2)
    run(cameras, (None, None), SETTLE_S)
    while any(rates > STEADY_RATIO * before):
        window = run(cameras, (None, None), 2)
        before, rates = rates, np.array([camera.fps(*window) for camera in cameras])
    start_s, end_s = run(cameras, (None, None), seconds)
    for name, camera in zip("ab", cameras, strict=True):
        camera.alone_fps = camera.fps(start_s, end_s)
        print(f"  {name} does {camera.alone_fps:.1f} frames/s")


def measure_uneven(cameras, busy, seconds, *, settle_s):
    """Returns the light camera's 95th percentile."""
    heavy, light = cameras[busy], cameras[1 - busy]
    ratios = (LIGHT, HEAVY) if busy else (HEAVY, LIGHT)
    plans, stages_ms = [], collections.defaultdict(list)

    def look():
        seen = msgspec.convert(heavy.head.command("observe"), Observation)
        plans.append(seen.plan.routes)
        for stage in seen.traffic.stages if len(plans) > settle_s else ():
            stages_ms[stage.node].append(1000 * stage.compute_s / stage.frames)

    start_s, end_s = run(cameras, ratios, settle_s + seconds, each_second=look)
    window = (start_s + settle_s, end_s)
    print(
        f"  {'ab'[busy]} at {HEAVY}x delivers {heavy.delivered_ratio(*window):.1%} "
        f"({ENOUGH_RATIO:.0%} first after {help_came_after_s(heavy, start_s, end_s):.2f} s); "
        f"{'ba'[busy]} at {LIGHT}x delivers {light.delivered_ratio(*window):.1%}, "
        f"95% of them within {p95_ms(light, *window):.0f} ms"
    )
    show_plans(plans[settle_s - 1 :])
    # A virtual machine's speed may halve for seconds, and the load does not follow.
    spans = (f"{min(ms):.0f} to {max(ms):.0f} ms on {node}" for node, ms in stages_ms.items())
    print(f"    its stage took {', and '.join(spans)}; {1000 / heavy.alone_fps:.0f} ms at first")
    return p95_ms(light, *window)


def measure_overload(cameras, seconds):
    plans = []

    def note_plans():
        plans.append([routes_of(camera.head) for camera in cameras])

    start_s, end_s = run(cameras, (HEAVY, HEAVY), SETTLE_S + seconds, each_second=note_plans)
    rates = [camera.fps(start_s + SETTLE_S, end_s) for camera in cameras]
    print(f"  both at {HEAVY}x: {rates[0]:.1f} and {rates[1]:.1f} frames/s")
    for own in zip(*plans[SETTLE_S - 1 :], strict=True):
        show_plans(own)
    return np.array(rates)


def measure(heads, cameras, seconds):
    print("Alone")
    allow_peers(heads, [])
    measure_alone(cameras, seconds)
    alone_ms = measure_uneven(cameras, 0, seconds, settle_s=1)
    alone_fps = measure_overload(cameras, seconds)

    print("Lending")
    for camera in cameras:
        camera.offer(LIGHT)
    allow_peers(heads, None)
    lending_ms = measure_uneven(cameras, 0, seconds, settle_s=SETTLE_S)
    measure_uneven(cameras, 1, seconds, settle_s=SETTLE_S)
    kept = measure_overload(cameras, seconds) / alone_fps
    print(
        f"Lending adds {lending_ms - alone_ms:.0f} ms to b's 95th percentile, "
        f"where a's stage takes {1000 / cameras[0].alone_fps:.0f} ms.\n"
        f"Overloaded, they keep {kept[0]:.1%} and {kept[1]:.1%} of what they do alone."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", type=Path, help="two; ResNet-18 and a plain CNN if none"
    )
    parser.add_argument("--seconds", type=int, default=30, help="of each measurement")
    parser.add_argument("--threads", default="auto", help="a number skips the race of engines")
    options = parser.parse_args()
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        models = [path.resolve() for path in options.models] or [
            resnet.pretrained_resnet18(),
            tiny_cnn(cluster.folder / "plain.onnx", size=112, channels=64, layers=4),
        ]
        heads = [
            cluster.node(
                name,
                prefix=("taskset", "--cpu-list", str(core)),
                control={"period_s": 1.0},
                pipeline={"model": model, "threads": options.threads},
                cluster={"peers": []},
            )
            for name, model, core in zip("ab", models, CORES[:2], strict=True)
        ]
        allow_peers(heads, [])
        cameras = [stack.enter_context(Camera(*each)) for each in zip(heads, CORES, strict=False)]
        measure(heads, cameras, options.seconds)


if __name__ == "__main__":
    main()
