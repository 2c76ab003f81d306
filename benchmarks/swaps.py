"""Swaps a model again and again under load: is each frame answered once, and is memory flat?

A head has two models and a peer, and a client keeps each model busy. Every swap writes new weights
to the same path. Exits with 1 if an answer is missing or wrong, or if a worker has grown.
"""

import argparse
import shutil
import statistics
import sys
import time

import psutil

from tests.support.cluster import Cluster
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.swapping import SwapLoad, reload_and_wait

FRAMES_PER_S = 20
DISTINCT_FILES = 5
# Each file has 8 MB of weights, so one revision in ten that stayed in memory would show.
CLASSES = 131_072
# From the run's second fifth to its last, in the median.
ALLOWED_GROWTH = {"MB": 8, "threads": 2, "descriptors": 2}


def sample(nodes):
    values = {}
    for node in nodes:
        for role, pid in (("control", node.process.pid), ("worker", node.status()["worker_pid"])):
            process, name = psutil.Process(pid), f"{node.name} {role}"
            values[name, "MB"] = process.memory_info().rss / 1e6
            values[name, "threads"] = process.num_threads()
            values[name, "descriptors"] = process.num_fds()
    return values


def run(swaps):
    with Cluster() as cluster:
        folder = cluster.folder
        files = [
            tiny_cnn(folder / f"{seed}.onnx", seed=seed, layers=1, classes=CLASSES)
            for seed in range(DISTINCT_FILES)
        ]
        path, steady = shutil.copy(files[0], folder / "model.onnx"), tiny_cnn(folder / "other.onnx")
        head = cluster.node("head", models={"swapped": {"file": path}, "steady": {"file": steady}})
        peer = cluster.node("peer")
        head.wait_until(lambda status: status["ready"])
        samples, durations_s = [], []
        with (
            SwapLoad(head.socket, files, name="swapped", frames_per_s=FRAMES_PER_S) as load,
            Load(head.socket, steady, name="steady", frames_per_s=FRAMES_PER_S) as other,
        ):
            split_onto_peer(head, load)
            for number in range(1, swaps + 1):
                shutil.copy(files[number % len(files)], path)
                started_s = time.monotonic()
                assert reload_and_wait(head, "swapped")["swaps"] == number
                durations_s.append(time.monotonic() - started_s)
                split_onto_peer(head, load)
                samples.append(sample([head, peer]))
        assert load.answered_by == [number % len(files) for number in range(swaps + 1)]
        assert not head.metrics()["placerd_worker_restarts_total",]
        for name, each in (("swapped", load), ("steady", other)):
            print(
                f"{name}: {each.sent} frames sent, {each.right} answered rightly; "
                f"the longest gap between answers was {each.longest_wait_s:.2f} s"
            )
        print(f"{peer.status()['frames']['computed_here']} frames went through the peer")
        print(f"{swaps} swaps took {statistics.median(durations_s):.2f} s each, in the median")
    return samples


def split_onto_peer(head, load):
    """So that each swap finds frames under way on both nodes."""
    head.wait_until(lambda status: status["models"]["swapped"]["plan"])
    head.wait_until(lambda _: "peer" in head.command("observe", model="swapped")["nodes"])
    head.command("pin", model="swapped", split=1)
    head.wait_until(lambda status: status["models"]["swapped"]["plan"]["split"] == 1)
    load.wait_for_more(4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=50)
    samples = run(parser.parse_args().swaps)
    fifth, is_flat = len(samples) // 5, True
    for name, unit in samples[0]:
        early, late = (
            statistics.median(each[name, unit] for each in part)
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        has_grown = late - early > ALLOWED_GROWTH[unit]
        is_flat &= not has_grown
        print(f"{name}: {early:.0f} to {late:.0f} {unit}{', which is too much' * has_grown}")
    sys.exit(not is_flat)


if __name__ == "__main__":
    main()
