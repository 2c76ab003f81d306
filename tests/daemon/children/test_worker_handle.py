import time

from placerd.core.observation import Traffic
from placerd.daemon.children import worker_handle
from placerd.daemon.children.worker_handle import HUNG_AFTER_S, WorkerHandle
from placerd.pipeline.protocol.messages import ModelReport, WorkerReport, WorkerSettings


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
