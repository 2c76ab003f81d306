"""One real node, asked through each of its servers."""

import ast
import contextlib
import gzip
import io
import json
import os
import signal
import socket
import zlib
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from placerd.web.bodies import MAX_BODY_BYTES
from placerd.web.budget import MAX_REQUESTS
from placerd.web.connections import MAX_CONNECTIONS
from tests.support import detectors, models
from tests.support.cluster import Cluster, problem_codes
from tests.support.serving import (
    FINDER_SIZE,
    JSON_LENGTH,
    FrigateDetector,
    Http,
    address,
    colour_finder,
    form_request,
    reply_on,
    saved,
    scene,
    server_process,
    tensor_request,
)
from tests.support.waiting import wait_for

RED, BLUE = [40, 60, 200, 220], [300, 20, 480, 140]
SCENE = saved(scene())
FRAME = np.asarray(scene(FINDER_SIZE, red=(16, 48, 64, 72), blue=None))[None]
ODD_NAME = "größe {1}"
ODD_PATH = "gr%C3%B6%C3%9Fe%20%7B1%7D"
INFER = f"/v2/models/{ODD_PATH}/infer"
FRIGATE_TIMEOUT_MS = 20_000
OWN_TASK = """
def read(outputs, picture):
    return [{"class": 0, "label": "cow", "score": s, "box": [0, 0, 9, 9]} for s in (0.3, 0.8)]
"""


@pytest.fixture(scope="module")
def node():
    with Cluster() as cluster:
        folder = cluster.folder
        (folder / "door").mkdir()
        scene((2000, 1000)).save(folder / "door" / "porch.png")
        crowd = [
            {"class": 0, "score": 0.5 + n / 100, "box": [16 * n, 0, 16 * n + 12, 100]}
            for n in range(30)
        ]
        crowd_notes = detectors.notes(end2end=True)
        (folder / "task.py").write_text(OWN_TASK)
        files = {
            "default": colour_finder(folder / "finder.onnx"),
            "own": colour_finder(folder / "own.onnx"),
            ODD_NAME: models.tiny_cnn(folder / "cnn.onnx"),
            "double": models.uncuttable(folder / "double.onnx"),
            "crowd": detectors.save_model(
                folder / "crowd.onnx", [detectors.final(40, crowd)], crowd_notes
            ),
        }
        listed = {name: {"file": file} for name, file in files.items()}
        listed["own"]["task"] = f"{folder / 'task.py'}:read"
        node = cluster.node(
            "pi",
            models=listed,
            sources={"door": {"uri": folder / "door", "model": "default"}},
            http={"listen": address()},
            frigate={"listen": address(), "timeout_ms": FRIGATE_TIMEOUT_MS},
        )
        node.files = files
        yield node
        assert "Traceback" not in node.log


@pytest.fixture(scope="module")
def http(node):
    return Http(node.config["http"]["listen"]).wait()


@pytest.fixture
def frigate(node, http):
    with FrigateDetector(node.config["frigate"]["listen"]) as frigate:
        yield frigate


def corners(prediction):
    return [prediction[key] for key in ("x_min", "y_min", "x_max", "y_max")]


def assert_works(http):
    (found,) = http.detect(image=SCENE).json["predictions"]
    assert corners(found) == pytest.approx(RED, abs=4)


@contextlib.contextmanager
def worker_stopped(node):
    pid = node.status()["worker_pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class TestOpenInferenceProtocol:
    @pytest.mark.parametrize("binary", [True, False])
    def test_answers_are_the_models_own(self, node, http, binary):
        frame = models.random_frame()
        reply = http.infer(ODD_PATH, frame, binary=binary, id="7")
        models.assert_same_outputs(reply.outputs, models.whole_model(node.files[ODD_NAME])(frame))
        assert (reply.json["id"], reply.json["model_name"]) == ("7", ODD_NAME)
        assert (JSON_LENGTH in reply.headers) == binary

    @pytest.mark.parametrize("binary", [True, False])
    def test_nan_and_infinity_pass_both_ways(self, http, binary):
        values = np.float32([np.nan, np.inf, -np.inf, 1.5])
        doubled = http.infer("double", {"input": values}, binary=binary).outputs["output"]
        np.testing.assert_array_equal(doubled, 2 * values)

    def test_callers_at_once_each_get_their_own_answer(self, http):
        def doubles(number):
            values = np.full(100_000 + number, number, np.float32)
            return np.array_equal(
                http.infer("double", {"input": values}).outputs["output"], 2 * values
            )

        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(doubles, range(48)))

    @pytest.mark.parametrize(
        ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
    )
    def test_a_body_may_be_compressed(self, http, name, compress):
        values = np.arange(300_000, dtype=np.float32) % 7
        body, headers = tensor_request({"input": values})
        packed, path = compress(body), "/v2/models/double/versions/1/infer"
        caller = http.sending(Content_Encoding=name)
        assert np.array_equal(caller.ask(path, packed, headers).outputs["output"], 2 * values)
        assert "cut short" in caller.ask(path, packed[:-9], headers).error
        assert "cannot read the body" in caller.ask(path, body, headers).error

    def test_a_model_is_described_as_ultralytics_reads_it(self, http):
        config = http.ask("/v2/models/default/config").json
        assert config["input"] == [
            {"name": "images", "data_type": "TYPE_FP32", "dims": [1, 3, 96, 128]}
        ]
        notes = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
        wanted = {
            "task": "detect",
            "names": {0: "red", 1: "blue"},
            "imgsz": [96, 128],
            "end2end": True,
        }
        assert notes | wanted == notes
        described = http.ask("/v2/models/double").json
        assert described["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1]}]
        assert http.ask("/v2/models/default/labels").body == b"0 red\n1 blue\n"
        assert http.ask("/v2").json["name"] == "placerd"

    @pytest.mark.parametrize(
        "inputs",
        [
            {"input": np.zeros((1, 3, 32, 31), np.float32)},
            {"input": np.zeros((1, 3, 32, 32), np.float64)},
            {"other": np.zeros((1, 3, 32, 32), np.float32)},
            {},
        ],
    )
    def test_a_wrong_input_is_told_what_the_model_takes(self, http, inputs):
        reply = http.infer(ODD_PATH, inputs)
        assert reply.status == 400
        assert "takes 'input' as FP32 [1, 3, 32, 32]" in reply.error

    @pytest.mark.parametrize(
        "path",
        [
            "/v2/models/cows/infer",
            "/v2/models/double/versions/2/infer",
            "/v2/repository/models/x/load",
        ],
    )
    def test_what_is_not_there_is_not_found(self, http, path):
        reply = http.ask(path, b"{}")
        assert (reply.status, list(reply.json)) == (404, ["error"])


class TestDeepStack:
    def test_boxes_are_in_the_sent_pictures_pixels_best_first(self, http):
        reply = http.detect(image=SCENE, min_confidence="0.1", api_key="").json
        red, blue = reply["predictions"]
        assert reply["success"]
        assert [(p["label"], p["confidence"]) for p in (red, blue)] == [("red", 0.9), ("blue", 0.2)]
        assert corners(red) + corners(blue) == pytest.approx(RED + BLUE, abs=4)
        assert {type(corner) for corner in corners(red)} == {int}

    def test_a_turned_photograph_is_read_upright(self, http):
        exif = Image.Exif()
        exif[0x0112] = 6
        turned = saved(scene().rotate(90, expand=True), "JPEG", exif=exif, quality=95)
        (found,) = http.detect(image=turned).json["predictions"]
        assert corners(found) == pytest.approx(RED, abs=5)

    def test_nothing_found_is_an_empty_list(self, http):
        assert http.detect(image=SCENE, min_confidence="0,95").json["predictions"] == []

    def test_frigate_which_sends_no_confidence_gets_no_more_than_twenty(self, http):
        capped = http.detect("custom/crowd", image=SCENE).json
        whole = http.detect("custom/crowd", image=SCENE, min_confidence=0.4).json["predictions"]
        assert (len(whole), capped["predictions"]) == (30, whole[:20])
        assert "20 of 30" in capped["message"]

    @pytest.mark.parametrize(("least", "scores"), [(0.3, [0.8, 0.3]), (0.5, [0.8])])
    def test_min_confidence_holds_for_a_users_own_task(self, http, least, scores):
        reply = http.detect("custom/own", image=SCENE, min_confidence=least).json
        assert [found["confidence"] for found in reply["predictions"]] == scores

    def test_the_models_are_listed(self, node, http):
        assert set(http.ask("/v1/vision/custom/list", b"").json["models"]) == set(node.files)

    @pytest.mark.parametrize(
        ("route", "fields", "status", "cause"),
        [
            ("detection", {"picture": SCENE}, 400, "`image`"),
            ("detection", {"image": b"<html>"}, 400, "not a picture"),
            ("detection", {"image": SCENE[: len(SCENE) // 2]}, 400, "truncated"),
            ("detection", {"image": SCENE, "min_confidence": 45}, 400, "from 0 to 1"),
            ("detection", {"image": SCENE, "min_confidence": "nan"}, 400, "from 0 to 1"),
            (f"custom/{ODD_PATH}", {"image": SCENE}, 400, "no detector"),
            ("custom/double", {"image": SCENE}, 400, "must take one picture"),
            ("custom/ipcam-general", {"image": SCENE}, 404, "crowd"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_bad_input_is_told_its_cause(self, http, route, fields, status, cause):
        reply = http.detect(route, **fields)
        assert (reply.status, reply.json["success"]) == (status, False)
        assert cause in reply.error

    @given(st.data())
    def test_a_damaged_form_is_answered_or_refused(self, http, data):
        body, headers = form_request(min_confidence=0.5, image=b"x")
        start = data.draw(st.integers(0, len(body)))
        end = data.draw(st.integers(start, min(start + 20, len(body))))
        pieces = st.sampled_from([b"\r\n", b"--edge", b"--", b"Content-Type: multipart/mixed\r\n"])
        damage = b"".join(data.draw(st.lists(pieces | st.binary(max_size=4), max_size=4)))
        reply = http.ask("/v1/vision/detection", body[:start] + damage + body[end:], headers)
        assert (reply.status, reply.json["success"]) == (400, False)


class TestFrigate:
    def test_detections_are_rows_of_shares_of_the_frame(self, frigate):
        rows = frigate.detect(FRAME)
        assert rows[0] == pytest.approx([0, 0.9, 48 / 96, 16 / 128, 72 / 96, 64 / 128], abs=1e-3)
        assert not rows[1:].any()

    def test_an_upload_is_refused(self, frigate):
        reply = json.loads(
            frigate.exchange({"model_data": True, "model_name": "x"}, bytes(1 << 20))
        )
        assert (reply["model_saved"], reply["model_loaded"]) == (False, False)
        assert frigate.detect(FRAME).any()

    @pytest.mark.parametrize(
        ("frame", "is_answered", "words"),
        [
            (FRAME.transpose(0, 3, 1, 2), False, "input_tensor: nhwc"),
            (np.float32(FRAME / 255), False, "'float32'"),
            (FRAME.repeat(2, 1).repeat(2, 2), True, "width: 128 and height: 96"),
        ],
        ids=["layout", "type", "size"],
    )
    def test_frames_that_do_not_fit_show_in_the_status(
        self, node, frigate, frame, is_answered, words
    ):
        right = frigate.detect(FRAME)
        assert frigate.detect(frame) == pytest.approx(right * is_answered, abs=0.01)
        status = node.wait_until(lambda status: words in str(status["problems"]))
        (code,) = (each["code"] for each in status["problems"] if words in str(each))
        assert code == ("frigate_resized" if is_answered else "frigate")
        assert is_answered or not status["ready"]
        frigate.detect(FRAME)
        node.wait_until(lambda status: code not in problem_codes(status))

    def test_frames_that_frigate_has_given_up_are_not_computed(self, node, frigate):
        def delivered(status):
            return status["models"]["default"]["frames"]["delivered"]

        def settled():
            """The count, once a report has taken in all that went before."""
            count = node.status()["models"]["double"]["frames"]["delivered"]
            Http(node.config["http"]["listen"]).infer("double", {"input": np.float32([1])})
            return delivered(
                node.wait_until(lambda s: s["models"]["double"]["frames"]["delivered"] > count)
            )

        before = settled()
        with worker_stopped(node):
            frigate.timeout_ms = 200
            assert [frigate.detect(FRAME) for _ in range(3)] == [None] * 3
            node.wait_until(lambda status: "not answered within" in str(status["problems"]))
        frigate.timeout_ms = FRIGATE_TIMEOUT_MS
        assert frigate.detect(FRAME).any()
        assert settled() - before == 1
        for _ in range(20):
            frigate.detect(FRAME)
        node.wait_until(lambda status: "frigate" not in problem_codes(status))


class TestOtherSites:
    PATHS = ("/page/state", "/v2/models/default")

    @pytest.mark.parametrize(
        "host", ["rebound.test", "127.0.0.1.rebound.test:80", "localhost.test", "["]
    )
    def test_a_name_that_another_site_could_own_is_refused(self, http, host):
        rebound = http.sending(Host=host)
        assert {rebound.ask(path).status for path in ("/", *self.PATHS)} == {403}
        assert rebound.detect(image=SCENE).status == 403

    @pytest.mark.parametrize(
        "marks",
        [
            {"Origin": "http://other.test"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec_Fetch_Site": "cross-site"},
            {"Sec_Fetch_Site": "same-site"},
        ],
    )
    def test_a_request_that_another_site_made_is_refused(self, http, marks):
        visitor = http.sending(**marks)
        assert {visitor.ask(path).status for path in self.PATHS} == {403}
        assert visitor.detect(image=SCENE).status == 403
        assert visitor.ask("/page/try/default", SCENE).status == 403

    @pytest.mark.parametrize("host", ["localhost:8", "127.0.0.1", "[::1]:8"])
    def test_the_page_itself_is_let_in_and_shared_with_nobody(self, http, host):
        page = http.sending(Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin")
        reply = page.ask("/page/state")
        assert (reply.status, reply.headers["Cross-Origin-Resource-Policy"]) == (200, "same-origin")
        assert "frame-ancestors 'none'" in page.ask("/").headers["Content-Security-Policy"]


class TestLimits:
    def test_a_body_that_announces_too_much_is_refused_unread(self, http):
        with http.begin(INFER, MAX_BODY_BYTES + 1) as connection:
            reply = reply_on(connection)
        assert (reply.status, "32 MiB" in reply.error) == (413, True)

    def test_so_is_one_that_grows_too_large(self, http):
        megabyte = bytes(1 << 20)
        assert http.ask(INFER, iter([megabyte] * 33)).status == 413
        bomb = gzip.compress(megabyte * 33, compresslevel=1)
        assert http.sending(Content_Encoding="gzip").ask(INFER, bomb).status == 413

    def test_bodies_that_are_refused_or_abandoned_are_freed(self, node, http):
        server = server_process(node)
        before_bytes = server.memory_info().rss
        assert http.detect(image=bytes(24 << 20)).status == 400
        with http.begin(INFER, 30 << 20) as connection:
            connection.sendall(bytes(24 << 20))
        wait_for(lambda: server.memory_info().rss < before_bytes + (12 << 20), timeout_s=10)

    def test_past_the_limit_on_requests_comes_a_refusal_and_those_who_hang_up_are_forgotten(
        self, node, http
    ):
        body, headers = tensor_request(models.random_frame())
        with worker_stopped(node), contextlib.ExitStack() as callers:
            for _ in range(MAX_REQUESTS):
                callers.enter_context(http.begin(INFER, len(body), headers)).sendall(body)
            refusal = wait_for(lambda: (r := http.ask(INFER, b"")).status == 503 and r)
            assert refusal.headers["Retry-After"] == "1"
            assert http.ask("/page/state").status == 200
            callers.close()
            wait_for(lambda: http.ask(INFER, b"").status == 400)

    def test_slow_senders_and_idle_connections_give_way(self, http):
        with contextlib.ExitStack() as callers:
            slow = [callers.enter_context(http.begin(INFER, 1 << 20)) for _ in range(MAX_REQUESTS)]
            for _ in range(MAX_CONNECTIONS - MAX_REQUESTS):
                callers.enter_context(socket.create_connection((http.host, http.port)))
            statuses = set()
            wait_for(
                lambda: statuses.add(http.detect(image=SCENE).status) or 200 in statuses,
                timeout_s=20,
            )
            assert statuses <= {200, 503}
            assert reply_on(slow[0]).status == 408


class TestPage:
    def test_a_sources_picture_comes_once_with_its_result(self, http):
        state = wait_for(lambda: (state := http.ask("/page/state").json)["pictures"] and state)
        picture = state["pictures"]["door"]
        assert (picture["name"], picture["size"]) == ("porch.png", [2000, 1000])
        assert picture["result"][0]["box"] == pytest.approx(RED, abs=16)
        shown = Image.open(io.BytesIO(b64decode(picture["jpeg"])))
        assert shown.width <= 960
        assert shown.getpixel((40, 46)) == pytest.approx((255, 0, 0), abs=8)
        again = http.ask(f"/page/state?have={picture['serial']}&since_s={state['now_s'] - 2}").json
        assert not again["pictures"]
        assert again["samples"] != state["samples"]

    def test_each_plan_is_explained_and_its_start_is_marked(self, node, http):
        state = wait_for(
            lambda: (
                all(
                    (s := http.ask("/page/state").json)["status"]["models"][name]["ready"]
                    for name in node.files
                )
                and s
            )
        )
        assert "most frames per second" in state["reasons"]["default"][0]
        assert {(c["model"], c["text"]) for c in state["changes"]} >= {("default", "whole on pi")}

    def test_only_the_pages_own_files_are_served(self, http):
        assert http.ask("/static/app.js").headers.get_content_type() == "text/javascript"
        assert http.ask("/static/..%2Fserver.py").status == 404


def test_a_crash_of_the_server_touches_nothing_else(node, http):
    server = server_process(node)
    others = set(psutil.Process(node.process.pid).children()) - {server}
    server.kill()
    wait_for(lambda: not server.is_running())
    assert_works(http.wait())
    assert all(process.is_running() for process in others)
    node.wait_until(lambda status: "server" not in problem_codes(status))


def test_a_request_outlives_the_worker(node, http):
    with ThreadPoolExecutor(1) as pool:
        pid = node.status()["worker_pid"]
        os.kill(pid, signal.SIGSTOP)
        works = pool.submit(assert_works, http)
        http.ask("/v2")
        os.kill(pid, signal.SIGKILL)
        works.result()


def test_after_a_swap_the_labels_are_the_new_models(node, http, frigate):
    assert_works(http.wait())
    assert frigate.detect(FRAME).any()
    assert "labelmap_path" not in str(node.status()["problems"])
    colour_finder(node.files["default"], names=("rot", "blau"), size=(64, 64))
    node.command("reload")

    def label():
        (found,) = http.detect(image=SCENE).json["predictions"]
        assert corners(found) == pytest.approx(RED, abs=8)
        return found["label"]

    wait_for(lambda: label() == "rot")
    box = frigate.detect(FRAME)[0, 2:]
    assert box == pytest.approx([48 / 96, 16 / 128, 72 / 96, 64 / 128], abs=0.02)
    node.wait_until(lambda status: "labelmap_path" in str(status["problems"]))

    colour_finder(node.files["default"])
    node.command("reload")
    wait_for(lambda: label() == "red")
    frigate.detect(FRAME)
    node.wait_until(lambda status: "labelmap_path" not in str(status["problems"]))


def test_outputs_that_never_decode_show_in_the_status_until_one_does(node, http):
    def swap_in(score):
        rows = detectors.final(40, [{"class": 0, "score": score, "box": RED}])
        detectors.save_model(node.files["crowd"], [rows], detectors.notes(end2end=True))
        node.command("reload")

    def is_reported(status):
        http.detect("custom/crowd", image=SCENE)
        return "to the model crowd fails" in str(status["problems"])

    swap_in(score=7)
    assert not node.wait_until(is_reported)["ready"]
    swap_in(score=0.7)
    node.wait_until(lambda status: not is_reported(status))
