"""A head on one CPU thread and a peer on an NVIDIA GPU, as real daemons: `make test-cuda`."""

import itertools
import statistics
import time

import numpy as np
import onnxruntime
import pytest

from placerd.demo.resnet import build_resnet18
from placerd.pipeline import Client
from tests.support.cluster import Cluster
from tests.support.models import assert_same_outputs, random_frame, whole_model
from tests.support.waiting import wait_for

CUDA = "CUDAExecutionProvider"
ON_GPU = {"providers": [CUDA, "CPUExecutionProvider"]}
FRAMES = [random_frame(seed, size=224) for seed in range(8)]
ROUNDS = 10

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        CUDA not in onnxruntime.get_available_providers(),
        reason="needs onnxruntime-gpu and an NVIDIA GPU; run `make test-cuda`",
    ),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_resnet18(tmp_path_factory.mktemp("model") / "resnet18.onnx", pretrained=False)


def start_pair(cluster, model, **peer_options):
    head = cluster.node("head", board=None, pipeline={"model": model})
    peer = cluster.node("gpu", board=None, pipeline=ON_GPU, **peer_options)
    head.wait_for_peers("gpu")
    return head, peer


def peers_share(status):
    """Of all the blocks that the plan runs."""
    blocks = sum(
        route["share"] * (stage["end"] - stage["start"])
        for route in status["plan"]["routes"]
        for stage in route["stages"]
        if stage["node"] == "gpu"
    )
    return blocks / status["model"]["blocks"]


def frames_per_s(answers, duration_s=2.0):
    started_s, frames = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - started_s) < duration_s:
        next(answers)
        frames += 1
    return frames / elapsed_s


def test_every_split_gives_the_outputs_of_the_whole_model_on_the_cpu(model):
    expected = list(map(whole_model(model), FRAMES))
    errors = []
    with Cluster() as cluster:
        head, peer = start_pair(cluster, model)
        with Client(head.socket) as client:
            for split in range(head.status()["model"]["blocks"]):
                head.pin_split(split)
                for outputs, wanted in zip(client.stream(FRAMES), expected, strict=True):
                    error = np.abs(outputs["logits"] - wanted["logits"]).max()
                    errors.append(error / np.abs(wanted["logits"]).max())
        peer.wait_until(lambda status: status["frames"]["computed_here"] >= len(errors))
        assert f"cannot use {CUDA}" not in peer.log
    print(f"\n{len(errors)} frames, off by at most {max(errors):.1e} of the peak")
    assert max(errors) <= 1e-4


def test_the_automatic_plan_moves_the_work_to_the_gpu(model):
    with Cluster() as cluster:
        head, _ = start_pair(cluster, model)
        blocks = head.status()["model"]["blocks"]
        with Client(head.socket) as client:
            answers = client.stream(itertools.cycle(FRAMES))

            def rate_once(condition):
                def settled():
                    frames_per_s(answers, 0.5)
                    return condition(peers_share(head.status()))

                wait_for(settled, what="the plan")
                frames_per_s(answers, 1.0)  # Frames of the former plan are still under way.
                return frames_per_s(answers)

            alone, together = [], []
            for _ in range(ROUNDS):
                together.append(rate_once(lambda share: share > 0.5))
                head.command("pin", split=blocks)
                alone.append(rate_once(lambda share: share == 0))
                head.command("unpin")
    ratios = sorted(np.divide(together, alone))
    print(
        f"\nframes/s: {statistics.median(alone):.0f} alone, {statistics.median(together):.0f} with "
        f"the peer; {statistics.median(ratios):.1f} times ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    )
    # A peer that fell back to its one CPU thread could at best double the rate.
    assert statistics.median(ratios) > 3


def test_a_peer_that_cannot_reach_its_gpu_says_so_and_serves_on_the_cpu(model):
    with Cluster() as cluster:
        head, peer = start_pair(cluster, model, environment={"CUDA_VISIBLE_DEVICES": ""})
        head.pin_split(0)
        with Client(head.socket) as client:
            assert_same_outputs(client.infer(FRAMES[0]), whole_model(model)(FRAMES[0]))
        assert peer.log.count(f"cannot use {CUDA}") == 1
