"""Made-up recordings of the demo, for testing what is drawn and counted from them."""

import msgspec

from placerd.core.plan import Route
from placerd.daemon.status import FrameStatus, ModelStatus, PeerStatus, PlanStatus, Status
from placerd.demo.record import Moment, Record
from placerd.demo.story import Story

STORY = Story(length_s=90, good_link_mbps=100)
BLOCKS = 12


def board(node):
    return {
        "node": node,
        "board": "Virtual Raspberry Pi 4",
        "temperature_c": 60.0,
        "temperature_limit_c": 75.0,
        "frequency_domains": (),
        "throttled": (),
        "guard": None,
        "shedding": False,
        "load_ratio": 1.0,
        "memory_available_bytes": 1 << 30,
        "power_w": 6.0,
        "power_source": "estimated",
        "serving": None,
    }


def moment(elapsed_s, *, split=5, peer_mhz=1500, peer=None, **changes):
    plan = PlanStatus(
        split=split,
        routes=(Route.cut("head", "peer", split, BLOCKS),),
        clocks_mhz={"head": {"policy0": 1500.0}, "peer": {"policy0": peer_mhz}},
        predicted=None,
    )
    link = {"usable": True, "bandwidth_mbps": 97.0, "round_trip_ms": 1.0}
    status = Status(
        **board("head"),
        cluster="demo",
        role="head",
        software="0",
        policy="dqn",
        objective="throughput",
        target_fps=None,
        max_latency_ms=None,
        target_met=None,
        paused=False,
        dry_run=False,
        overrides={},
        broker_connected=True,
        worker_pid=None,
        model=ModelStatus(name="model", id="0", blocks=BLOCKS),
        frames=FrameStatus(),
        peers=(PeerStatus(**board("peer") | link | (peer or {})),),
        plan=plan,
        pending_plan=None,
        runners_up=(),
        problems=(),
    )
    return Moment(
        elapsed_s=elapsed_s,
        chapter=STORY.chapter_at(elapsed_s),
        status=msgspec.structs.replace(status, **changes),
        temperature_c={"head": 58.0, "peer": 71.0},
        clock_mhz={"head": 1500, "peer": peer_mhz},
        fps=30.0,
        delivered=round(30 * elapsed_s),
        wrong=0,
    )


def record_of(*moments, model_name="ResNet-18"):
    return Record(STORY, model_name, alone_fps=20.0, moments=list(moments))
