import pytest

from placerd.demo.feeder import Feeder, Sample
from tests.support import models
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def head():
    with Cluster() as cluster:
        models.tiny_cnn(cluster.folder / "model.onnx")
        daemon = cluster.node("head", pipeline={"model": cluster.folder / "model.onnx"})
        daemon.wait_for_peers()
        yield daemon


def test_wrong_results_and_failed_frames_are_each_counted(head):
    whole = models.whole_model(head.config["pipeline"]["model"])
    frame, other = models.random_frame(0), models.random_frame(1)
    right, wrong = Sample(frame, whole(frame)), Sample(other, whole(frame))
    refused = Sample(models.random_frame(size=8), whole(frame))

    feeder = Feeder([right, wrong, refused])
    with feeder.feeding(head.socket):
        wait_for(lambda: feeder.delivered >= 20)

    assert feeder.wrong == (feeder.sent + 1) // 3
    assert feeder.sent - feeder.delivered == feeder.sent // 3
    assert "expected 'input'" in feeder.error
