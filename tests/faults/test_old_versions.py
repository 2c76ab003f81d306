"""What this version does to protect itself must not harm clients and peers that run 0.1.0."""

import io

import numpy as np
import pytest
from PIL import Image

from placerd.pipeline import Client
from tests.compat import versions
from tests.support.cluster import Cluster
from tests.support.models import assert_same_outputs, tiny_cnn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OLD_PROGRAM = """
import sys
import numpy as np
from placerd.pipeline import Client, FrameError

frame = {"input": np.ones((1, 3, 32, 32), np.float32)}
clients = [Client(sys.argv[1]) for _ in range(140)]
print(len({client.infer(frame)["output"].tobytes() for client in clients * 2}))
wrong = {"input": np.ones((1, 3, 2000, 2000), np.float32)}
for answer in clients[0].stream([frame, wrong, frame], return_errors=True):
    print(type(answer).__name__)
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    model = tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")
    with Cluster() as cluster:
        head = cluster.node("a", pipeline={"model": model})
        versions.release().node(cluster, "b")
        head.wait_for_peers("b", timeout_s=300)
        yield head


def test_an_old_client_survives_giving_way_and_a_refusal_from_the_header(head):
    printed = versions.release().run("-c", OLD_PROGRAM, head.socket)
    assert printed.split() == ["1", "dict", "FrameError", "dict"]


def test_a_picture_that_an_old_peer_would_get_wrong_is_prepared_by_the_head(head):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).random((32, 32), np.float32)).save(file, "TIFF")
    with Client(head.socket) as client:
        head.pin_split(4)
        at_home = client.infer(file.getvalue())
        before = head.pin_split(0)["frames"]
        for outputs in client.stream([file.getvalue()] * 5):
            assert_same_outputs(outputs, at_home)
    after = head.wait_until(lambda s: s["frames"]["delivered"] >= before["delivered"] + 5)["frames"]
    assert after["rerun"] == before["rerun"]
    assert after["computed_here"] < before["computed_here"] + 5
