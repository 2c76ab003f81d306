import os

import pytest

from placerd.daemon.children.guest_crashes import GuestCrashes
from placerd.pipeline.protocol.messages import GuestLoading
from tests.support.load import Load
from tests.support.models import tiny_cnn

# For each process of one node: as if memory ran out whenever a guest's model is timed.
DEADLY_TIMING = """
import os, sys
if "placerd.pipeline.worker.worker" in sys.orig_argv:
    from placerd.pipeline.profiling import profiler
    profiler.time_sample = lambda *_, **__: os.kill(os.getpid(), 9)
"""


def test_only_deaths_during_a_load_count_and_each_further_one_doubles_the_refusal():
    crashes = GuestCrashes()
    for event in (GuestLoading("a"), GuestLoading(None), -9, GuestLoading("a"), -9, -9):
        crashes.note(event, 0)
    assert crashes.refused(0) == ()
    for now_s, until_s in ((0, 600), (600, 1800)):
        for event in (GuestLoading("a"), -9):
            crashes.note(event, now_s)
        assert (crashes.refused(until_s - 1), crashes.refused(until_s)) == (("a",), ())


@pytest.mark.slow
def test_a_guest_whose_model_kills_the_worker_does_not_stop_the_lenders_own(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DEADLY_TIMING)
    own, other = (tiny_cnn(tmp_path / f"{seed}.onnx", seed=seed, layers=1) for seed in (1, 2))
    cluster.node("guest", pipeline={"model": other})
    lender = cluster.node("lender", pipeline={"model": own}, environment=path_to(tmp_path))
    lender.wait_until(lambda status: "left out for now" in str(status["problems"]))
    with Load(lender.socket, own, frames_per_s=40) as load:
        load.wait_for_more(10)
    assert lender.metrics()["placerd_worker_restarts_total",] in (2, 3)


def path_to(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}
