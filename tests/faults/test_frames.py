"""Whole daemons under real memory limits, given frames that used to kill them."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from placerd.pipeline import Client, FrameError
from tests.support import hostile, models, resnet
from tests.support.cgroups import MemoryCgroup
from tests.support.cluster import Cluster, problem_codes
from tests.support.hostile import RawClient

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def assert_unharmed(group, node):
    assert (group.oom_kills, node.metrics()[("placerd_worker_restarts_total",)]) == (0, 0), node.log


@contextlib.contextmanager
def limited(limit_mib, model):
    """A head, which must not have died when the block ends."""
    with MemoryCgroup(limit_mib) as group, Cluster() as cluster:
        node = cluster.node("small", prefix=group.prefix, pipeline={"model": model})
        node.wait_until(lambda status: status["plan"], timeout_s=300)
        yield node
        assert_unharmed(group, node)


def infer(node, frame):
    with Client(node.socket, timeout_s=300) as client:
        return client.infer(frame)


def sees_the_cat(node):
    return infer(node, resnet.cat_picture().read_bytes())["logits"].argmax() == resnet.CAT_CLASS


def noisy_jpeg(width, height):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG", quality=83)
    return file.getvalue()


def test_a_small_file_of_many_pixels_gets_a_result_or_an_error():
    picture = hostile.flat_png(8000, 6000)
    with limited(512, resnet.pretrained_resnet18()) as node:
        for _ in range(4):
            assert infer(node, picture)["logits"].shape == (1, 1000)
        assert sees_the_cat(node)
    with limited(320, resnet.pretrained_resnet18()) as node:
        for _ in range(4):
            with pytest.raises(FrameError, match="MB of memory"):
                infer(node, picture)
        assert sees_the_cat(node)


def test_a_hundred_large_photographs_at_once_are_all_served():
    photograph, png = noisy_jpeg(4000, 3000), hostile.flat_png(8000, 6000)
    assert len(photograph) > 8e6
    frames = [photograph] * 50 + [png] + [photograph] * 50
    with limited(512, resnet.pretrained_resnet18()) as node, ThreadPoolExecutor(101) as pool:
        results = list(pool.map(lambda frame: infer(node, frame)["logits"], frames))
    assert sum(np.array_equal(logits, results[0]) for logits in results) == 100


@pytest.mark.parametrize(("size", "complaint"), [(32, "expected 'input'"), ("any", "MB of memory")])
def test_a_tensor_as_large_as_the_memory_is_refused_on_a_connection_that_lasts(
    tmp_path, size, complaint
):
    model = models.tiny_cnn(tmp_path / "m.onnx", size=size)
    with limited(256, model) as node, Client(node.socket) as client:
        with pytest.raises(FrameError, match=complaint):
            client.infer({"input": np.zeros((1, 3, 4650, 4640), np.float32)})
        frame = models.random_frame()
        models.assert_same_outputs(client.infer(frame), models.whole_model(model)(frame))


def test_a_model_with_open_sizes_serves_what_fits_and_refuses_the_rest(tmp_path):
    served = []
    with limited(384, models.tiny_cnn(tmp_path / "m.onnx", size="any")) as node:
        for side in [*range(400, 2001, 100), 400]:
            with contextlib.suppress(FrameError):
                for _ in range(2):  # ONNX Runtime lays out its memory anew for a size it has seen.
                    infer(node, models.random_frame(size=side))
                served.append(side)
    assert served[:4] == [400, 500, 600, 700]
    assert served[-1] == 400
    assert 2000 not in served


def test_a_short_sequence_with_vast_attention_is_refused(tmp_path):
    def tokens(count):
        return dict.fromkeys(("tokens", "mask"), np.ones((1, count), np.int64))

    with limited(256, models.tiny_transformer(tmp_path / "m.onnx")) as node:
        with pytest.raises(FrameError, match="MB of memory"):
            infer(node, tokens(20_000))
        assert infer(node, tokens(1000))["output"].shape == (1, 1000, 4)


def test_clients_that_never_take_their_large_results_keep_nobody_out(tmp_path):
    model = hostile.amplifying(tmp_path / "m.onnx", output_mib=12)
    with limited(384, model) as node, contextlib.ExitStack() as stack:
        for _ in range(20):
            deaf = stack.enter_context(RawClient(node.socket))
            for _ in range(20):
                deaf.submit(hostile.one_float(0))
        assert infer(node, hostile.one_float(7))["output"][-1] == 7


def test_a_loop_that_fills_the_memory_bans_nothing(tmp_path):
    """No header tells what it will take, so the kernel may be quicker than the worker."""
    model = hostile.looping(tmp_path / "m.onnx", hoarding=True)
    with MemoryCgroup(384) as group, Cluster() as cluster:
        node = cluster.node("small", prefix=group.prefix, pipeline={"model": model})
        node.wait_until(lambda status: status["plan"])
        with pytest.raises(FrameError, match=r"memory|died"):
            infer(node, hostile.loop_frame(hostile.ENDLESS))
        assert infer(node, hostile.loop_frame(3))["output"][0] == 3
        assert "keep killing" not in node.log


def test_a_small_peer_survives_new_splits_and_large_frames():
    inputs = resnet.picture_inputs(resnet.cat_picture())
    expected = {"logits": resnet.whole_model_logits(inputs)}
    with MemoryCgroup(384) as group, Cluster() as cluster:
        head = cluster.node("head", pipeline={"model": resnet.pretrained_resnet18()})
        peer = cluster.node("peer", prefix=group.prefix)
        head.wait_for_peers("peer", timeout_s=300)
        with Client(head.socket, timeout_s=300) as client:
            for split in [(1 + 5 * step) % 17 for step in range(16)] + [0]:
                head.pin_split(split)
                before = peer.status()["frames"]["computed_here"]
                for outputs in client.stream([inputs] * 6):
                    models.assert_same_outputs(outputs, expected)
                peer.wait_until(lambda s, n=before: s["frames"]["computed_here"] > n)
            large = [hostile.flat_png(8000, 7900), np.zeros((7000, 7000, 3), np.uint8)]
            assert len(list(client.stream(large))) == 2
        assert_unharmed(group, peer)
        assert "frames_failing" not in problem_codes(head.status())
