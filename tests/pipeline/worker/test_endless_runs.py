"""Real workers, and frames whose run would never end."""

import pytest

from placerd.core.plan import Route
from placerd.pipeline import FrameError
from placerd.pipeline.protocol.messages import RunStuck
from tests.support import hostile
from tests.support.hostile import ENDLESS, loop_frame, square_frame
from tests.support.waiting import wait_for
from tests.support.workers import follow, lease, workers


def test_an_endless_run_fails_alone_on_a_head_and_on_a_peer(tmp_path):
    model = hostile.looping(tmp_path / "loop.onnx")
    with workers() as start:
        head, peer = start("head", model=model, max_run_s=1), start("peer", max_run_s=1)
        lease(head, peer)
        for node in ("head", "peer"):
            since = follow(head, [peer], Route.whole(node, head.profile.block_count))
            with head.client() as client:
                frames = map(loop_frame, (3, ENDLESS, 5))
                before, endless, after = client.stream(frames, return_errors=True)
            assert "pipeline.max_run_s: 1" in str(endless)
            assert (before["output"][0], after["output"][0]) == (3, 5)
            head.settle()
            assert head.frames_on(node, since) == 2
        assert any("max_run_s" in str(report.served_failure) for report in peer.reports())
        assert head.exits == peer.exits == []


def test_a_run_that_ignores_being_ended_costs_a_restart_and_only_its_own_frame(tmp_path):
    with workers() as start:
        head = start("head", model=hostile.one_slow_operator(tmp_path / "m.onnx"), max_run_s=1)
        with head.client() as client:
            answers = client.stream(map(square_frame, (2000, 220)))
            with pytest.raises(FrameError, match=r"pipeline\.max_run_s"):
                next(answers)
            assert next(answers)["output"].item() == 1
        assert wait_for(lambda: head.exits) == [1]
        [stuck] = (event for event in head.events if isinstance(event, RunStuck))
        assert stuck.timed_model_id is None
