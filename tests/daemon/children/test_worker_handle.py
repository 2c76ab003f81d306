import time

from placerd.daemon.children import worker_handle
from placerd.daemon.children.worker_handle import HUNG_AFTER_S, WorkerHandle
from placerd.pipeline.protocol.messages import WorkerSettings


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
