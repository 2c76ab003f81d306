import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from placerd.pipeline.engines import run_watch
from placerd.pipeline.engines.run_watch import AUTO_WALL_RATIO, MIN_AUTO_CPU_S, Run, RunWatch
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.profiling import profiler
from tests.support import hostile
from tests.support.models import open_graph
from tests.support.waiting import wait_for


def seconds_until_ended(monkeypatch, *, cpu_share, max_run_s=None, usual_s=0.01, **options):
    """On a clock that ticks once a second, for a run that gets this share of a core."""
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    watch, started_s = RunWatch(max_run_s), time.monotonic()
    with Run(watch, usual_s=usual_s, model_id="m", **options) as run:
        for second in range(10_000):
            monkeypatch.setattr(time, "process_time", lambda s=second: s * cpu_share)
            watch.tick(started_s + second)
            if run.reason:
                return second
    return None


@pytest.mark.parametrize(
    ("options", "expected_s"),
    [
        ({"cpu_share": 1}, MIN_AUTO_CPU_S),
        ({"cpu_share": 0.5}, 2 * MIN_AUTO_CPU_S),
        ({"cpu_share": 0}, AUTO_WALL_RATIO * MIN_AUTO_CPU_S),
        ({"cpu_share": 1, "usual_s": 2}, 100),
        ({"cpu_share": 0.5, "max_run_s": 3}, 3),
        ({"cpu_share": 1, "max_run_s": 300}, 300),
        ({"cpu_share": 1, "max_run_s": 3, "is_frame": False}, MIN_AUTO_CPU_S),
    ],
)
def test_a_run_gets_longer_if_its_model_is_slow_or_its_board_busy(monkeypatch, options, expected_s):
    monkeypatch.setattr(run_watch, "available_bytes", lambda: 1 << 30)
    assert seconds_until_ended(monkeypatch, **options) == pytest.approx(expected_s, abs=2)


def test_time_in_which_the_whole_process_stood_still_does_not_count():
    watch, now_s = RunWatch(5), time.monotonic()
    with Run(watch, usual_s=1, model_id="m") as run:
        watch.tick(now_s)
        watch.tick(now_s + 600)
    assert not run.reason


@pytest.mark.parametrize(("left_mib", "ended"), [([200, 120, 40], True), ([40, 40, 39], False)])
def test_an_overdue_run_is_ended_if_memory_runs_out_under_it(monkeypatch, left_mib, ended):
    watch, now_s = RunWatch(), time.monotonic()
    with Run(watch, usual_s=0.01, model_id="m") as run:
        for second, left in enumerate([left_mib[0], *left_mib]):
            monkeypatch.setattr(run_watch, "available_bytes", lambda left=left: left << 20)
            watch.tick(now_s + second)
    assert bool(run.reason) == ended


@pytest.mark.parametrize("measure", [profiler.profile_model, profiler.time_sample])
def test_a_model_that_never_ends_while_it_is_timed_is_refused(tmp_path, monkeypatch, measure):
    monkeypatch.setattr(run_watch, "MIN_AUTO_CPU_S", 0.1)
    graph = open_graph(hostile.looping(tmp_path / "loop.onnx", count=hostile.ENDLESS))
    watch = RunWatch()
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(measure, graph, watch=watch)
        wait_for(lambda: watch.tick(time.monotonic()) or timing.done())
    with pytest.raises(ModelError, match=r"cannot time the model.*pipeline\.max_run_s: auto"):
        timing.result()
