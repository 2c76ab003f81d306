"""Other people's clients, unchanged, against real exports that are split across two nodes."""

import os
import subprocess
from pathlib import Path

import pytest

from placerd.daemon.commands.control_socket import request
from tests.support.cluster import Cluster
from tests.support.serving import TOKEN, Http, address
from tests.support.system import unavailable
from tests.support.ultralytics_exports import exported
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXPORTS = ("yolo11n-ten", "11-seg", "11-pose", "11-cls", "26-end-to-end")


@pytest.fixture(scope="module")
def head():
    if "PLACERD_CLIENTS_PYTHON" not in os.environ:
        unavailable("needs the clients' environment; run `make test-clients`")
    files = {name: {"file": exported(name)} for name in EXPORTS}
    with Cluster() as cluster:
        (cluster.folder / "token").write_text(TOKEN)
        # Ultralytics cannot send a token.
        http = {"listen": address(), "token_file": cluster.folder / "token", "open": True}
        cluster.node("peer")
        head = cluster.node("head", models=files, http=http)
        head.wait_for_peers("peer", timeout_s=600)
        Http(http["listen"]).wait()
        yield head


def run(head, client, name):
    """What the client printed, once it is sure that its frames crossed to the peer."""

    def model(status):
        return status["models"][name]

    split = model(head.status())["blocks"] // 2
    # It is refused until the peer has loaded this model too.
    pin = {"command": "pin", "model": name, "split": split}
    wait_for(lambda: request(head.control_socket, pin)["ok"], timeout_s=300, period_s=0.5)
    before = head.wait_until(
        lambda s: model(s)["plan"]["split"] == split and not model(s)["pending_plan"], timeout_s=300
    )
    path = exported(name)
    command = [
        os.environ["PLACERD_CLIENTS_PYTHON"],
        "-P",
        Path(__file__).with_name("other_clients.py"),
    ]
    command += [
        client,
        head.config["http"]["listen"],
        name,
        path,
        *path.parent.glob("photographs/*.jpg"),
    ]
    ran = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"API_KEY": TOKEN}
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    after = head.wait_until(
        lambda s: model(s)["frames"]["delivered"] > model(before)["frames"]["delivered"]
    )
    assert [stage["node"] for stage in model(after)["plan"]["routes"][0]["stages"]] == [
        "head",
        "peer",
    ]
    assert model(after)["frames"]["rerun"] == model(before)["frames"]["rerun"]
    return ran.stdout


def test_tritonclient(head):
    assert "refused: [400] the model takes 'images' as FP32" in run(
        head, "tritonclient", "yolo11n-ten"
    )


def test_deepstack_python(head):
    assert run(head, "deepstack", "yolo11n-ten").count("agreed") == 2


@pytest.mark.parametrize("name", EXPORTS)
def test_ultralytics(head, name):
    assert run(head, "ultralytics", name).count("agreed") == 2
