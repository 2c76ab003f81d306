import time

import pytest

from placerd.core.observation import Traffic
from placerd.daemon.children import worker_handle
from placerd.daemon.children.model_records import ModelRecord
from placerd.daemon.children.worker_handle import HUNG_AFTER_S, WorkerHandle
from placerd.pipeline.protocol.messages import (
    ModelReport,
    ModelSettings,
    Revision,
    WorkerReport,
    WorkerSettings,
)


class SilentChild:
    pid, kills = 1234, 0

    def kill(self):
        self.kills += 1


def test_a_worker_that_is_active_but_never_reports_is_killed_in_the_end(monkeypatch, tmp_path):
    monkeypatch.setattr(worker_handle, "_activity", lambda pid: (pid, time.monotonic_ns()))
    settings = WorkerSettings(node="a", state_dir=str(tmp_path), threads=1)
    worker = WorkerHandle(settings, wake=lambda: None)
    worker.child = SilentChild()
    kills = []
    for silent_s in (10, HUNG_AFTER_S - 1, HUNG_AFTER_S + 1, HUNG_AFTER_S + 2):
        worker.poll(worker.reported_s + silent_s)
        kills.append(worker.child.kills)
    assert kills == [0, 0, 1, 1]


def test_only_a_backlog_that_is_new_wakes_the_agent(tmp_path):
    wakes, woken = [], []
    settings = WorkerSettings(node="a", state_dir=str(tmp_path))
    worker = WorkerHandle(settings, wake=lambda: wakes.append(True))
    for backlog in (0, 0, 2, 3, 0, 1):
        wakes.clear()
        report = ModelReport(traffic=Traffic(backlog_frames=backlog))
        worker._collect(WorkerReport(models={"default": report}))
        woken.append(bool(wakes))
    assert woken[1:] == [False, True, False, False, True]


@pytest.mark.parametrize(("own_id", "is_problem"), [(None, True), ("bad", True), ("good", False)])
def test_a_ban_is_a_heads_problem_only_if_it_is_on_a_model_of_its_own(own_id, is_problem):
    worker = WorkerHandle(WorkerSettings(node="a", state_dir=""), wake=lambda: None)
    worker.banned = lambda _now_s: {"bad": ((0, 4),)}
    if own_id:
        record = worker.models["default"] = ModelRecord()
        record.revision = Revision(id="1", settings=ModelSettings(path="a"), model_id=own_id)
    assert bool(worker.problems) == is_problem
