"""Whole daemons at their default settings, and runs that would never end."""

import pytest

from placerd.pipeline import Client, FrameError
from tests.support import hostile
from tests.support.cluster import Cluster, problem_codes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_an_endless_run_is_ended_and_status_follows_the_frames(tmp_path):
    with Cluster() as cluster:
        node = cluster.node("a", pipeline={"model": hostile.looping(tmp_path / "m.onnx")})
        node.wait_until(lambda status: status["plan"])
        with Client(node.socket) as client:
            answers = client.stream(map(hostile.loop_frame, (hostile.ENDLESS, 3)))
            with pytest.raises(FrameError, match=r"pipeline\.max_run_s: auto"):
                next(answers)
            assert next(answers)["output"][0] == 3
            node.wait_until(lambda s: s["frames"]["delivered"] and s["frames"]["failed"])
            assert not problem_codes(node.status()) & {"frames_failing", "frames_stalled"}

            list(client.stream([b"a picture"] * 5, return_errors=True))
            status = node.wait_until(lambda status: "frames_failing" in problem_codes(status))
            assert "got a picture" in str(status["problems"])
            client.infer(hostile.loop_frame(1))
            node.wait_until(lambda status: "frames_failing" not in problem_codes(status))


def test_a_long_run_that_the_config_allows_shows_as_a_stall(tmp_path):
    settings = {"model": hostile.looping(tmp_path / "m.onnx"), "max_run_s": 20}
    with Cluster() as cluster:
        node = cluster.node("a", pipeline=settings)
        node.wait_until(lambda status: status["plan"])
        with hostile.RawClient(node.socket) as client:
            client.submit(hostile.loop_frame(hostile.ENDLESS))
            node.wait_until(lambda status: "frames_stalled" in problem_codes(status))
            assert "max_run_s: 20" in client.next_header("error")["reason"]
        node.wait_until(lambda status: "frames_stalled" not in problem_codes(status))


@pytest.mark.parametrize("heeds_the_flag", [True, False])
def test_a_model_that_never_ends_while_it_is_timed_is_refused(tmp_path, heeds_the_flag):
    if heeds_the_flag:
        settings = {"model": hostile.looping(tmp_path / "m.onnx", count=hostile.ENDLESS)}
    else:
        model = hostile.one_slow_operator(tmp_path / "m.onnx")
        settings = {"model": model, "input_shapes": {"input": [1, 1, 2000, 2000]}}
    with Cluster() as cluster:
        node = cluster.node("a", pipeline=settings)
        status = node.wait_until(lambda status: "model" in problem_codes(status), timeout_s=200)
        assert "pipeline.max_run_s" in str(status["problems"])
        assert node.log.count("a run will not end") == (not heeds_the_flag)
