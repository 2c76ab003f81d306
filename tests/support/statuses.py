"""Statuses and totals with something in every field."""

from msgspec.structs import asdict, replace

from placerd.core.board import Fan
from placerd.core.latencies import LATENCY_BUCKETS_S
from placerd.core.plan import Route
from placerd.core.prediction import Prediction
from placerd.core.problem import Problem
from placerd.daemon.status.status import (
    DomainStatus,
    EngineStatus,
    FrameStatus,
    GuestStatus,
    ModelState,
    ModelSummary,
    PeerStatus,
    PlanStatus,
    SourceStatus,
    Status,
    Totals,
)

GUEST = GuestStatus(head="gate", demand_ratio=0.25, share_ratio=0.5)
_BOARD = {
    "board": "Raspberry Pi 4 Model B",
    "temperature_c": 61.5,
    "temperature_limit_c": 75.0,
    "frequency_domains": (
        DomainStatus(name="policy0", actual_mhz=1200, limit_mhz=1400, min_mhz=600, max_mhz=1500),
    ),
    "throttled": (),
    "fans": (Fan(name="fan1", rpm=0, duty_ratio=0.0),),
    "guard": None,
    "shedding": False,
    "load_ratio": 0.9,
    "memory_available_bytes": 3 << 30,
    "power_w": 5.2,
    "power_source": "estimated",
    "serving": None,
    "max_power_w": 6.0,
}


def peer_status(**changes):
    link = {"usable": True, "bandwidth_mbps": 80.0, "round_trip_ms": 2.5}
    return PeerStatus(**{**_BOARD, **link, "node": "shed", "serving": "porch", **changes})


def plan_status(*routes, fps=12.5, bottleneck="link"):
    return PlanStatus(
        split=routes[0].split("porch") if routes else None,
        routes=routes,
        clocks_mhz={"porch": {"policy0": 1400}, "shed": {"policy0": 1500}},
        predicted=Prediction(
            fps=fps,
            capacity_fps=fps,
            latency_ms=140,
            power_w=10.4,
            temperature_c={"porch": 68.0, "shed": 71.0},
            bottleneck=bottleneck,
        ),
    )


def head_status(**changes):
    status = Status(
        **_BOARD,
        node="porch",
        cluster="default",
        role="head",
        software="1.2.3",
        policy="dqn",
        objective="throughput",
        target_fps=10.0,
        max_fps=15.0,
        max_latency_ms=None,
        target_met=True,
        paused=False,
        dry_run=False,
        overrides={},
        broker_connected=True,
        worker_pid=4321,
        model=ModelSummary(name="resnet18.onnx", id="ab12", blocks=14),
        frames=FrameStatus(fps=12.1, latency_ms=150, delivered=90, dropped=3, computed_here=90),
        peers=(peer_status(),),
        plan=plan_status(Route.cut("porch", "shed", 6, 14, "zstd")),
        pending_plan=None,
        runners_up=(plan_status(Route.whole("porch", 14), fps=7.3, bottleneck="heat"),),
        problems=(Problem(code="no_vcgencmd", message="No vcgencmd.", fix="Install it."),),
        ready=True,
        sources={
            "default": SourceStatus(
                up=True, frames={"published": 90, "lost": 2}, motion=True, counts={"cat": 1}
            )
        },
    )
    status = replace(status, **changes)
    if status.model and "models" not in changes:
        return replace(status, models={"default": model_state(status)})
    return status


def model_state(status, **changes):
    """The state of a model that is as the status's own fields say."""
    shared = set(ModelState.__struct_fields__) & set(Status.__struct_fields__)
    state = ModelState(
        **{key: getattr(status, key) for key in shared} | {"problems": (), "overrides": {}},
        **asdict(status.model),
        file=f"/models/{status.model.name}",
        revision="cd34",
        swapping=False,
        swaps=0,
        error=None,
        engine=EngineStatus(parallel_frames=4, lone_threads=4, is_racing=False, race=(), notes=()),
    )
    return replace(state, **changes)


def bare_status():
    """A node with no model, peer, broker, sensor or cpufreq."""
    return head_status(
        role="governor",
        temperature_c=None,
        frequency_domains=(),
        fans=(),
        target_fps=None,
        target_met=None,
        broker_connected=None,
        model=None,
        frames=FrameStatus(),
        peers=(),
        plan=None,
        runners_up=(),
        problems=(),
        sources={},
    )


def busy_totals():
    return Totals(
        energy_j={"estimated": 520.0},
        latency_counts=(2,) * (len(LATENCY_BUCKETS_S) + 1),
        latency_s=13.5,
        model_latencies={"default": ((2,) * (len(LATENCY_BUCKETS_S) + 1), 15.0)},
        stage_compute_s=6.0,
        queue_depths={"compute": 2},
        decisions=100,
        decision_s=0.4,
        resplits=3,
        guard_interventions=1,
        target_missed_s=4.0,
        tick_overruns={"guard": 0, "agent": 2},
        tick_age_s={"guard": 0.1, "agent": 0.6},
        reward=0.8,
        loss=0.02,
    )
