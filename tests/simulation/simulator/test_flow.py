import math

import pytest
from msgspec.structs import replace

from placerd.core.plan import Route
from placerd.simulation.models import measured_workload
from placerd.simulation.simulator.flow import Costing, Pace, solve

WORKLOAD = measured_workload("resnet18")
BLOCKS = WORKLOAD.costs.block_count
PACES = {"head": Pace(1, 1), "server": Pace(100, 100)}


@pytest.mark.parametrize(("mbps", "spills"), [(10, False), (500, True)])
def test_whole_frames_pass_cut_ones_to_the_same_peer_only_if_they_are_quicker(mbps, spills):
    costing = Costing(WORKLOAD, "head", overlap_ratio=1.0)
    routes = (
        replace(Route.cut("head", "server", BLOCKS - 1, BLOCKS), share=0.9),
        replace(Route.whole("server", BLOCKS), share=0.1),
    )
    costs = [costing.cost(route, PACES, lambda *_: (125_000 * mbps, 0.001)) for route in routes]
    cut, whole = solve(costs, math.inf, "head")
    assert (cut.fps / whole.fps != pytest.approx(9)) == spills
