"""A real daemon holds `max_power_w` on an emulated board, which heats with its worker's CPU use."""

import itertools
import time

import numpy as np
import pytest

from placerd.demo.rig.virtual_board import POWER, VirtualPi
from placerd.pipeline import Client
from tests.support.cluster import Cluster
from tests.support.models import random_frame, tiny_cnn
from tests.support.power import highest_mean_w

SIZE = 160


class MeteredPi(VirtualPi):
    def __init__(self, root):
        super().__init__(root)
        self.stretches = []

    def step(self, elapsed_s, load_ratio):
        self.stretches.append((elapsed_s, POWER.power_w(self.clock_khz / 1_500_000, load_ratio)))
        super().step(elapsed_s, load_ratio)


@pytest.mark.slow
@pytest.mark.parametrize("cap_w", [3.3, 5.0], ids=["resting", "slowed"])
def test_a_client_that_never_rests_gets_the_cap_and_no_more(cap_w):
    with Cluster() as cluster, MeteredPi(cluster.folder / "board") as board:
        model = tiny_cnn(cluster.folder / "tiny.onnx", size=SIZE, channels=48)
        hardware = {"root": board.root, "max_power_w": cap_w}
        node = cluster.node(
            "a", board=None, hardware=hardware, pipeline={"model": model}, control={"period_s": 1}
        )
        board.attach(node.wait_until(lambda status: status["ready"])["worker_pid"])
        board.stretches.clear()
        frame, ends_s = random_frame(0, size=SIZE), time.monotonic() + 25
        frames = itertools.takewhile(lambda _: time.monotonic() < ends_s, itertools.repeat(frame))
        with Client(node.socket) as client:
            count = sum(1 for _ in client.stream(frames))
        stretches, status = list(board.stretches), node.status()
    lengths_s, powers_w = np.transpose(stretches)
    mean_w, highest_w = np.average(powers_w, weights=lengths_s), highest_mean_w(stretches)
    print(f"cap {cap_w} W: {mean_w:.2f} W, {highest_w:.2f} W at most over 10 s, {count} frames")
    assert highest_w <= 1.05 * cap_w
    assert mean_w > POWER.idle_w + 0.3 * (cap_w - POWER.idle_w)
    assert (status["capped_by"], status["problems"]) == (["power"], [])
