"""Eight RTSP cameras and two models on one node: shares, the cost of a stream, and `motion`.

The cameras are local servers that send 720p H.264 at 15 frames/s. The footage is synthetic: a
photograph with noise, a clock, and figures that walk in. The node has default settings.
"""

import argparse
import collections
import contextlib
import functools
import io
import math
import os
import statistics
import sys
import time
from typing import NamedTuple

import psutil

from benchmarks.pipeline_rounds import verdict
from benchmarks.video import DEFAULTS, FPS, SIZE, TOPIC, busy_clip, wait_for_engines
from tests.support.broker import Listener
from tests.support.cameras import RtspCamera
from tests.support.clips import Visit, cached_clip, footage, repeated
from tests.support.cluster import Cluster
from tests.support.resnet import pretrained_resnet18
from tests.support.ultralytics_exports import exported

CAMERAS, MAX_FPS = 8, 5
MODELS = ("yolo11n", "resnet18")
MIN_SHARE_RATIO = MIN_SAVED_RATIO = 0.9
SETTLE_S = 2.0

# From a tenth of the picture's height to most of it. The last is gone after two frames.
VISITS = [
    *(Visit(3 + 8 * n, 4 + 8 * n, height) for n, height in enumerate((0.1, 0.2, 0.4, 0.8))),
    Visit(35, 35.4, 0.3, walk_s=0.4),
]
LIGHTS = {
    "day": (4, lambda _: 1),
    "clouds": (4, lambda time_s: 0.7 + 0.25 * math.sin(time_s / 4)),
    "night": (10, lambda _: 0.25),
}


class Usage(NamedTuple):
    """Memory is the proportional set size, which counts a shared library once."""

    memory_mb: float
    cpu_s: float


class Node:
    def __init__(self, cluster, listener):
        files = dict(zip(MODELS, (exported("yolo11n-ten"), pretrained_resnet18()), strict=True))
        models = {name: {"file": file} for name, file in files.items()}
        self.daemon = cluster.node("a", board=None, models=models, **DEFAULTS)
        self.listener = listener
        wait_for_engines(self.daemon)

    def read(self, uris, **keys):
        """Have exactly these sources, which feed the models in turn."""
        self.daemon.config["sources"] = {
            f"camera{n}": {"uri": uri, "model": MODELS[n % 2], **keys} for n, uri in enumerate(uris)
        }
        self.daemon.configure()
        self.daemon.command("reload")
        self.daemon.wait_until(lambda s: all(each["up"] for each in s["sources"].values()))
        time.sleep(SETTLE_S)

    def measure(self, seconds):
        """Each source's results a second, and what each kind of process holds and uses a second."""
        before, start = self._usage(), len(self.listener.messages)
        start_s = time.monotonic()
        time.sleep(seconds)
        end, elapsed_s, after = (
            len(self.listener.messages),
            time.monotonic() - start_s,
            self._usage(),
        )
        results = self.listener.documents(TOPIC)[start:end]
        good = collections.Counter(each["source"] for each in results if not each["error"])
        rates = {name: good[name] / elapsed_s for name in self.daemon.config["sources"]}
        return rates, {
            kind: Usage(now.memory_mb, (now.cpu_s - before[kind].cpu_s) / elapsed_s)
            for kind, now in after.items()
        }

    def _usage(self):
        control = psutil.Process(self.daemon.process.pid)
        kinds = {"control": [control], "sources": [], "worker": []}
        for child in control.children():
            is_source = "placerd.pipeline.source.source" in child.cmdline()
            kinds["sources" if is_source else "worker"].append(child)
        return {
            kind: Usage(
                sum(each.memory_full_info().pss for each in processes) / 1e6,
                sum(sum(each.cpu_times()[:2]) for each in processes),
            )
            for kind, processes in kinds.items()
        }


@contextlib.contextmanager
def cameras(clip, seconds):
    video = repeated(clip, io.BytesIO(), seconds=seconds + 60, format="mpegts").getvalue()
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(RtspCamera(video=video, fps=FPS)) for _ in range(CAMERAS)]
        yield [f"rtsp://127.0.0.1:{server.port}/live" for server in servers]


def shares(node, seconds):
    with cameras(busy_clip(), 2 * seconds) as uris:
        node.read(uris[:2], max_fps=MAX_FPS)
        _, two = node.measure(seconds)
        node.read(uris, max_fps=MAX_FPS)
        rates, eight = node.measure(seconds)
        node.read([])
    print("| Each added stream costs | MB | % of a core |\n|---|---|---|")
    for kind, usage in eight.items():
        memory_mb, cores = ((a - b) / (CAMERAS - 2) for a, b in zip(usage, two[kind], strict=True))
        print(f"| {kind} | {memory_mb:.1f} | {100 * cores:.1f} |")
    memory_mb, cores = map(sum, zip(*eight.values(), strict=True))
    print(f"  all {CAMERAS} streams: {memory_mb:.0f} MB, {cores:.2f} cores")
    return _fairness(rates, f"at max_fps {MAX_FPS}", lambda _: MAX_FPS)


def overload(node, seconds):
    """With every frame wanted, a source's fair share is the mean of its model's sources."""
    with cameras(busy_clip(), seconds) as uris:
        node.read(uris)
        rates, _ = node.measure(seconds)
        node.read([])
    return _fairness(rates, "with no max_fps", statistics.mean)


def _fairness(rates, case, fair_fps):
    ratios = []
    for first, model in enumerate(MODELS):
        own = list(rates.values())[first::2]
        print(f"  {model} {case}: {', '.join(f'{fps:.2f}' for fps in own)} frames/s")
        ratios.append(min(own) / fair_fps(own))
    text = f"{case}, the worst source gets {min(ratios):.1%} of its share, target 90%"
    return verdict(text, min(ratios) >= MIN_SHARE_RATIO)


def still_clip():
    def light(time_s):
        return 0.9 + 0.08 * math.sin(time_s / 12 * math.tau)

    return cached_clip("still", lambda: footage(SIZE, seconds=12, fps=FPS, light=light), fps=FPS)


def still(node, seconds):
    with cameras(still_clip(), seconds) as uris:
        node.read(uris, max_fps=MAX_FPS, motion=True)
        rates, usage = node.measure(seconds)
        sources = node.daemon.status()["sources"].values()
        node.read([])
    # The source's own counts, which also cover its start, and would show frames that never came.
    looked, skipped = (sum(s["frames"][key] for s in sources) for key in ("published", "still"))
    cores = sum(each.cpu_s for each in usage.values())
    print(f"  {skipped} frames skipped, {looked} looked at: {sum(rates.values()):.2f} a second")
    print(f"  all {CAMERAS} streams with motion: {cores:.2f} cores")
    saved = skipped / (looked + skipped)
    return verdict(f"motion saves {saved:.1%} of inferences, target 90%", saved >= MIN_SAVED_RATIO)


def visit_clips():
    def frames(noise, light):
        return footage(SIZE, seconds=37, fps=MAX_FPS, visits=VISITS, noise=noise, light=light)

    return {
        name: cached_clip(f"visits-{name}", functools.partial(frames, *keys), fps=MAX_FPS)
        for name, keys in LIGHTS.items()
    }


def entrances(node, _seconds):
    """One counts as seen if its first frame has a result, and the frame before it has none."""
    clips, start = visit_clips(), len(node.listener.messages)
    node.read(clips.values(), motion=True)
    node.daemon.wait_until(
        lambda status: all(
            sum(s["frames"].values()) == 37 * MAX_FPS for s in status["sources"].values()
        ),
        timeout_s=300,
    )
    node.read([])
    results = node.listener.documents(TOPIC)[start:]
    looked = {(each["source"], round(each["position_s"] * MAX_FPS)) for each in results}
    missed = [
        f"{light} at {visit.start_s} s"
        for n, light in enumerate(clips)
        for visit in VISITS
        if (f"camera{n}", visit.start_s * MAX_FPS) not in looked
        or (f"camera{n}", visit.start_s * MAX_FPS - 1) in looked
    ]
    total = len(clips) * len(VISITS)
    text = f"{total - len(missed)} of {total} entrances woke the model in their first frame"
    return verdict("; missed ".join([text, *missed]), not missed)


PARTS = {part.__name__: part for part in (shares, overload, still, entrances)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=60, help="of each measurement")
    arguments = parser.parse_args()
    print(f"{CAMERAS} streams of {SIZE[1]}p H.264, {len(os.sched_getaffinity(0))} cores")
    with Cluster() as cluster, Listener(cluster.broker, TOPIC) as listener:
        node = Node(cluster, listener)
        met = [PARTS[name](node, arguments.seconds) for name in arguments.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
