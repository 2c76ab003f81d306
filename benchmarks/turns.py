"""Whether a quick model and a slow one share a board fairly, and what sharing costs.

Each model is first kept busy alone, and then both are at once. A model's share is its rate beside
the other over its rate alone. Fair shares are a half each, and add up to 1 if nothing is lost.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from placerd.pipeline import Client
from tests.support.cluster import Cluster
from tests.support.models import random_frame, tiny_cnn

SIZE = 64
SHAPES = {"quick": {"channels": 48, "layers": 3}, "slow": {"channels": 128, "layers": 6}}


def frames_per_s(head, name, duration_s):
    with Client(head.socket, model=name) as client:
        answers = client.stream(itertools.repeat(random_frame(size=SIZE)))
        next(answers)
        started_s, count = time.monotonic(), 0
        while (elapsed_s := time.monotonic() - started_s) < duration_s:
            next(answers)
            count += 1
    return count / elapsed_s


def measure(slots, *, rounds, duration_s):
    with Cluster() as cluster, ThreadPoolExecutor() as pool:
        models = {
            name: {"file": tiny_cnn(cluster.folder / f"{name}.onnx", size=SIZE, **shape)}
            for name, shape in SHAPES.items()
        }
        # With `threads` set, no race between engines takes the cores.
        head = cluster.node(
            "head", models=models, pipeline={"threads": 1, "parallel_frames": slots}
        )
        head.wait_until(lambda status: status["ready"])
        shares = {name: [] for name in models}
        for _ in range(rounds):
            alone = {name: frames_per_s(head, name, duration_s) for name in models}
            both = {name: pool.submit(frames_per_s, head, name, duration_s) for name in models}
            for name in models:
                shares[name].append(both[name].result() / alone[name])
    for name, values in shares.items():
        print(
            f"  {name}: {alone[name]:.0f} frames/s alone; share {statistics.median(values):.2f} "
            f"({min(values):.2f} to {max(values):.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    for slots in (1, 2):
        print(f"{slots} at a time, on one thread each")
        measure(slots, rounds=options.rounds, duration_s=options.seconds)


if __name__ == "__main__":
    main()
