"""Whatever happens to a model's files, answers come from the model that was loaded."""

import os
import signal

import pytest

from placerd.pipeline import Client
from tests.support import models
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def pair():
    with Cluster() as cluster:
        model = models.tiny_cnn(cluster.folder / "tiny.onnx")
        head, peer = cluster.node("a", pipeline={"model": model}), cluster.node("b")
        head.wait_for_peers("b")
        yield head, peer


@pytest.fixture
def model(pair):
    """The head's file, which is made whole again afterwards."""
    path = pair[0].config["pipeline"]["model"]
    yield path
    models.tiny_cnn(path)


@pytest.fixture(scope="module")
def check_answers(pair, tmp_path_factory):
    """Sends frames until `node` has computed some, and compares every answer."""
    original = models.whole_model(models.tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx"))
    frame = models.random_frame()

    def check(node):
        before = node.status()["frames"]["computed_here"]

        def has_computed(status):
            models.assert_same_outputs(client.infer(frame), original(frame))
            return status["frames"]["computed_here"] > before + 5

        with Client(pair[0].socket) as client:
            node.wait_until(has_computed, timeout_s=120)

    return check


def stored_model(node):
    (path,) = node.config["node"]["state_dir"].glob("models/[0-9a-f]*.model")
    return path


def damage(path):
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 3)
        file.write(bytes(size - size // 3))


def kill_worker(node):
    pid = node.status()["worker_pid"]
    os.kill(pid, signal.SIGKILL)
    node.wait_until(lambda status: status["worker_pid"] not in (pid, None))


@pytest.mark.parametrize("damaged", ["peer", "head"])
def test_a_damaged_copy_is_replaced_and_changes_no_answer(pair, check_answers, damaged):
    head, peer = pair
    node, splits = (peer, (1, 2)) if damaged == "peer" else (head, (2, 3))
    head.pin_split(splits[0])
    check_answers(peer)
    path = stored_model(node)
    intact = path.read_bytes()
    damage(path)
    check_answers(node)
    head.wait_for_peers("b")
    head.pin_split(splits[1])
    check_answers(peer)
    assert path.read_bytes() == intact


def test_a_restarted_worker_ignores_a_replaced_or_deleted_file(pair, model, check_answers):
    head, _ = pair
    head.pin_split(2)
    for change in (lambda: models.tiny_cnn(model, seed=1), model.unlink):
        change()
        kill_worker(head)
        check_answers(head)


def test_a_head_still_sends_a_model_whose_stored_copy_is_deleted(pair, check_answers):
    head, peer = pair
    head.wait_for_peers("b")
    head.pin_split(2)
    check_answers(peer)
    for node in pair:
        stored_model(node).unlink()
    kill_worker(peer)
    peer.wait_until(lambda _: list(peer.config["node"]["state_dir"].glob("models/[0-9a-f]*")))
    check_answers(peer)
