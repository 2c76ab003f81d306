"""One node at default settings, against the best that plain callers get from the same cores.

The client, the broker and the control process share those cores with the worker, so their time
counts against placerd. Needs an idle machine. Exits with 1 if a target is missed.
"""

import argparse
import compileall
import contextlib
import importlib.util
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from PIL import Image

from benchmarks import one_board_caller
from benchmarks.pipeline import model_path
from benchmarks.pipeline_rivals import Rival
from benchmarks.pipeline_rounds import client_fps, compare, interleave, verdict
from benchmarks.pipeline_testbed import CORES, PICTURES
from benchmarks.video import wait_for_engines
from placerd.pipeline import Client
from placerd.pipeline.protocol.engine_setup import EngineSetup
from tests.compat import versions
from tests.support import ultralytics_exports
from tests.support.cluster import Cluster

KINDS = ("tensors", "JPEGs")
ENGINES = [name for name in ("onnxruntime", "openvino") if importlib.util.find_spec(name)]
# These stand in the config that 0.1.0 installs, and undo what test clusters set.
DEFAULTS = {
    "pipeline": {"threads": "auto", "providers": ["CPUExecutionProvider"]},
    "control": {"period_s": 1.0},
    "source": {"task": "classify"},
}


class Model(NamedTuple):
    fit: str
    side: int
    target: float


MODELS = {
    "resnet18": Model("stretch", 224, 0.9),
    "yolo11n": Model("letterbox", 320, 0.9),
    "mobilenet_v3_small": Model("stretch", 224, 0.8),
}


def start_node(cluster, path, version=None):
    sections = DEFAULTS | {"pipeline": DEFAULTS["pipeline"] | {"model": path}}
    node = (version or versions.present()).node(cluster, "head", board=None, **sections)
    node.wait_for_peers(timeout_s=300)
    if version is None:
        wait_for_engines(node)
    return node


def model_file(name):
    return ultralytics_exports.exported("yolo11n-ten") if name == "yolo11n" else model_path(name)


def camera_jpegs(folder):
    paths = [folder / f"{picture.stem}.jpg" for picture in PICTURES]
    for picture, path in zip(PICTURES, paths, strict=True):
        Image.open(picture).convert("RGB").resize((1280, 720)).save(path, quality=85)
    return paths


def frames_for(node, model, jpegs):
    """Each kind's frames."""
    with Client(node.socket) as client:
        name = client.describe()["inputs"][0]["name"]
    prepare = one_board_caller.FITS[model.fit]
    files = [path.read_bytes() for path in jpegs]
    return {"tensors": [{name: prepare(file, model.side)} for file in files], "JPEGs": files}


def callers_fps(callers, kind, seconds):
    with ThreadPoolExecutor(len(callers)) as pool:
        return sum(pool.map(lambda caller: caller.fps(f"{seconds} {kind}"), callers))


def fastest(arrangements, kind):
    """By heats whose figures are not used again."""
    totals = dict.fromkeys(arrangements, 0.0)
    for name in 2 * list(arrangements):
        totals[name] += callers_fps(arrangements[name], kind, 0.3)
    return max(totals, key=totals.get)


def lone_fps(client, frames, seconds):
    started_s = time.perf_counter()
    for count, frame in enumerate(itertools.cycle(frames), 1):
        client.infer(frame)
        if (elapsed_s := time.perf_counter() - started_s) > seconds:
            return count / elapsed_s
    raise AssertionError("no frames")


def speed(name, enter, options):
    """Frames/s under load, and the latency of one frame at a time."""
    model, path, cluster = MODELS[name], model_file(name), enter(Cluster())
    jpegs = camera_jpegs(cluster.folder)
    loaded, alone = {}, {}
    for engine, threads in itertools.product(ENGINES, range(1, len(CORES) + 1)):
        arguments = (engine, path, threads, model.fit, model.side, *jpegs)
        count = len(CORES) // threads
        callers = [enter(Rival(*arguments, program=one_board_caller)) for _ in range(count)]
        loaded[f"{count} × {engine} with {threads} threads"] = callers
        alone[f"{engine} with {threads} threads"] = callers[:1]
    node = start_node(cluster, path)
    setup = msgspec.convert(node.status()["models"]["default"]["engine"], EngineSetup)
    print(f" {name} runs on {setup.summary}")
    client, frames = enter(Client(node.socket)), frames_for(node, model, jpegs)
    for kind in options.kinds:
        if "load" in options.parts:
            print(f" {name}, {kind}, under load")
            best = fastest(loaded, kind)
            contenders = {
                "placerd": partial(client_fps, node.socket, frames[kind], seconds=options.seconds),
                best: partial(callers_fps, loaded[best], kind, options.seconds),
            }
            yield compare(interleave(contenders, options.rounds), *contenders, target=model.target)
        if "lone" in options.parts:
            print(f" {name}, {kind}, one at a time")
            best = fastest(alone, kind)
            contenders = {
                "placerd": partial(lone_fps, client, frames[kind], options.seconds / 2),
                best: partial(callers_fps, alone[best], kind, options.seconds / 2),
            }
            rates = interleave(contenders, options.rounds)
            rates["1.1 × its time + 1 ms"] = [1 / (1.1 / fps + 0.001) for fps in rates[best]]
            yield compare(rates, "placerd", "1.1 × its time + 1 ms", target=1)


def resident_mb(version):
    """The worker's and the control process's memory while ResNet-18 keeps every slot busy."""
    with Cluster() as cluster:
        node = start_node(cluster, model_path("resnet18"), version)
        client_fps(node.socket, [p.read_bytes() for p in camera_jpegs(cluster.folder)], seconds=4)
        pids = (node.status()["worker_pid"], node.process.pid)
        return [psutil.Process(pid).memory_info().rss / 1e6 for pid in pids]


def memory():
    print(" ResNet-18's memory, against release 0.1.0")
    # As pip has done for the release. A process that compiles its own source keeps 1 MB more.
    for package in ("agents", "cli", "controllers", "core", "daemon", "pipeline", "support"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    now, before = resident_mb(None), resident_mb(versions.release())
    for process, now_mb, before_mb, target in zip(
        ("worker", "control"), now, before, (1.3, 1.0), strict=True
    ):
        figure = f"{process}: {now_mb:.1f} MB / {before_mb:.1f} MB = {now_mb / before_mb:.3f}"
        yield verdict(f"{figure}, target at most {target}", now_mb <= target * before_mb)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("load", "lone", "memory")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=1.0, help="of one contender in one round")
    options = parser.parse_args()
    verdicts = []
    for name in options.models if {"load", "lone"} & set(options.parts) else ():
        with contextlib.ExitStack() as stack:
            verdicts += speed(name, stack.enter_context, options)
    if "memory" in options.parts:
        verdicts += memory()
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
