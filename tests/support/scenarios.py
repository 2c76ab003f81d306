"""Small scenarios whose right answers can be worked out by hand."""

from msgspec.structs import replace

from placerd.core.observation import Goal
from placerd.core.profile import Block
from placerd.simulation.boards import COOLINGS, PI4
from placerd.simulation.models import Workload, make_profile, transfer_costs
from placerd.simulation.traces import Trace
from placerd.simulation.world import NodeSetup, Scenario

BLOCKS = 4
TENSOR_BYTES = 125_000
ONE_SLOT_PI4 = replace(PI4, slots=1)


def four_blocks():
    """100 ms on a Pi 4, with one Mbit at every cut but the last."""
    blocks = [Block(time_ms=25.0, output_bytes=TENSOR_BYTES, memory_bytes=10**7)] * BLOCKS
    transfers = [transfer_costs(TENSOR_BYTES, 2.0)] * BLOCKS + [transfer_costs(40, 1.0)]
    return Workload(costs=make_profile("four", blocks, transfers), stage_overhead_ratio=0.0)


def cool_pi(name, **changes):
    setup = {"kind": ONE_SLOT_PI4, "cooling": COOLINGS["rpi4b-icetower-fan-on"]} | changes
    return NodeSetup(name=name, **setup)


def pis(*, peers=1, mbps=1000.0, head=None, **changes):
    """`head` changes the head's setup, and other keywords the scenario."""
    link = mbps if isinstance(mbps, Trace) else Trace.constant(mbps)
    others = (cool_pi(f"peer{number + 1}", link_mbps=link) for number in range(peers))
    nodes = (cool_pi("head", **(head or {})), *others)
    scenario = {"goal": Goal(), "workload": four_blocks(), "nodes": nodes, "overlap_ratio": 1.0}
    return Scenario(name="test", **scenario | changes)
