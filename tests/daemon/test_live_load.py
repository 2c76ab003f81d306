import pytest

from placerd.core.observation import Goal
from placerd.daemon.live_load import AS_FOUND, LiveLoad
from tests.support.observations import TOP_KHZ, make_node


@pytest.mark.parametrize(("load_ratio", "progress"), [(1.0, 0.5), (0.25, 0.5), (0.1, 1.0)])
def test_a_low_clock_under_a_high_ceiling_counts_unless_the_program_rests(load_ratio, progress):
    def frames(khz):
        board = make_node(khz=khz, limit_khz=TOP_KHZ, load_ratio=load_ratio).board
        return LiveLoad(Goal()).observe(board, AS_FOUND, 1.0, 1.0).traffic.delivered_frames

    assert frames(TOP_KHZ // 2) / frames(TOP_KHZ) == pytest.approx(progress)
