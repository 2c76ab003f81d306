"""What a worker that has a model of its own does to keep its board."""

import itertools
from types import SimpleNamespace

import pytest

from placerd.core.plan import Route
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for
from tests.support.workers import follow, lease, workers


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    quick, slow = tiny_cnn(folder / "quick.onnx"), tiny_cnn(folder / "slow.onnx", channels=256)
    with workers() as start:
        guest, lender = start("guest", model=quick), start("lender", model=slow)
        lease(guest, lender)
        follow(guest, [lender], Route.whole("lender", guest.profile.block_count))
        wait_for(lambda: lender.revision, what="the lender's own model")
        yield SimpleNamespace(guest=guest, lender=lender, quick=quick, slow=slow)


def wait_for_frames_on(node, guest):
    since = guest.settle()
    wait_for(lambda: guest.frames_on(node, since) > 5, what=f"frames on {node}")


def test_a_backlog_of_its_own_sends_a_guests_frames_back_with_no_word_from_control(pair):
    with Load(pair.guest.socket_path, pair.quick, frames_per_s=50):
        wait_for_frames_on("lender", pair.guest)
        with Load(pair.lender.socket_path, pair.slow):
            # Far sooner than a head gives up on a route that returns nothing.
            since = pair.guest.settle()
            wait_for(lambda: pair.guest.frames_on("guest", since) > 5, timeout_s=20)
        wait_for_frames_on("lender", pair.guest)
    assert not any(report.served_failures for report in pair.lender.reports())


def test_a_board_without_spare_time_takes_no_guests_frame(pair):
    pair.lender.order(has_spare_time=False)
    pair.lender.settle()
    since = pair.guest.settle()
    with Load(pair.guest.socket_path, pair.quick, frames_per_s=50) as load:
        load.wait_for_more()
    pair.guest.settle()
    assert pair.guest.frames_on("lender", since) == 0
    pair.lender.order(has_spare_time=True)


def test_a_guests_new_stage_cannot_take_the_memory_kept_for_the_own_models(pair):
    built = pair.lender.served.ready_spans
    services = (pair.guest.service(tuple(itertools.chain(built, [(1, 2)]))),)
    pair.lender.order(services=services, reserved_bytes=1 << 50)
    wait_for(lambda: pair.lender.served.failed_spans == ((1, 2),))
    assert pair.lender.served.ready_spans == built
    pair.lender.order(reserved_bytes=0)
    wait_for(lambda: (1, 2) in pair.lender.served.ready_spans)
    assert pair.lender.served.failed_spans == ()
