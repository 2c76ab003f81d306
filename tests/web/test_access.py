"""Who is let in, for each way of setting up `http`."""

import socket

import numpy as np
import pytest
from aiohttp.test_utils import make_mocked_request

from placerd.daemon.serving.messages import HttpSettings
from placerd.support.addresses import Address
from placerd.web.access import Access
from placerd.web.errors import RequestError
from tests.support.cluster import problem_codes
from tests.support.serving import TOKEN, Http, address, colour_finder, saved, scene

BEARER = {"Authorization": f"Bearer {TOKEN}"}
WRONG = {"Authorization": f"Bearer {TOKEN[:-1]}é"}
NAMED = {"Host": "pi1.local:10849"}
REBOUND = {"Host": "rebound.test", "Origin": "http://rebound.test"}


def verdict(check, headers):
    try:
        check(make_mocked_request("POST", "/", {"Host": "192.0.2.7"} | headers))
    except RequestError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("host", "token", "is_open", "headers", "inference", "pictures"),
    [
        ("127.0.0.1", None, False, {}, 200, 200),
        ("127.0.0.1", None, False, NAMED, 403, 403),
        ("127.0.0.1", TOKEN, False, {}, 401, 401),
        ("127.0.0.1", TOKEN, False, BEARER | NAMED, 200, 200),
        ("127.0.0.1", TOKEN, True, NAMED, 403, 401),
        ("0.0.0.0", TOKEN, False, {}, 401, 401),
        ("0.0.0.0", TOKEN, False, WRONG, 401, 401),
        ("0.0.0.0", TOKEN, False, {"Authorization": "Bearer "}, 401, 401),
        ("0.0.0.0", TOKEN, False, BEARER | NAMED, 200, 200),
        ("0.0.0.0", TOKEN, True, NAMED, 200, 401),
        ("0.0.0.0", TOKEN, True, REBOUND, 403, 401),
        ("0.0.0.0", TOKEN, True, {"Origin": "http://other.test"}, 403, 401),
        ("0.0.0.0", None, True, NAMED, 200, 403),
        ("0.0.0.0", None, True, BEARER | {"Host": "localhost"}, 200, 403),
    ],
)
def test_who_may_run_a_model_and_see_pictures(host, token, is_open, headers, inference, pictures):
    settings = HttpSettings(
        listen=Address(host, 1), token=token, open=is_open, frame_socket="", runtime_dir=""
    )
    access = Access(settings)
    assert verdict(access.check_caller, headers) == inference
    assert verdict(access.check_viewer, headers) == pictures


def test_a_node_waits_for_its_port_and_then_wants_the_token_on_every_route(cluster):
    (cluster.folder / "token").write_text(f"{TOKEN}\n")
    stranger = Http(listen := address())
    with socket.create_server((stranger.host, stranger.port)):
        node = cluster.node(
            "pi",
            pipeline={"model": colour_finder(cluster.folder / "finder.onnx")},
            http={"listen": listen, "token_file": cluster.folder / "token"},
        )
        node.wait_until(lambda status: "the port is in use" in str(status["problems"]))
    owner, picture = stranger.with_token().wait(), saved(scene())
    node.wait_until(lambda status: "server" not in problem_codes(status))

    model = "/v2/models/default"
    paths = ["/v2", "/v2/health/live", "/v2/health/ready", "/page/state", model]
    paths += [f"{model}/{route}" for route in ("ready", "config", "labels")]
    for caller, status in ((stranger, 401), (stranger.with_token("wrong"), 401), (owner, 200)):
        replies = [caller.ask(path) for path in paths]
        replies += [caller.detect(image=picture), caller.ask("/v1/vision/custom/list", b"")]
        replies += [caller.ask("/page/try/default", picture)]
        replies += [caller.infer("default", {"images": np.zeros((1, 3, 96, 128), np.float32)})]
        assert [reply.status for reply in replies] == [status] * len(replies)
    assert stranger.detect(image=picture, api_key=TOKEN).json["success"]
    assert stranger.detect(image=picture, api_key="wrong").status == 401
    assert stranger.ask("/v2/models/cows").status == 401
    assert stranger.ask("/").status == 200
    assert TOKEN not in node.log + str(node.status())
