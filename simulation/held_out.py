"""The scenarios that policies are judged on. Do not change them to suit a policy.

None of their models, coolings or kinds of link is ever drawn for training.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from placerd.core.observation import Goal, Objective
from placerd.core.plan import Precision
from placerd.simulation.boards import (
    COOLINGS,
    GPU_SERVER,
    PI3,
    PI4,
    PI4_BOOSTED,
    PI5,
    SERVER_COOLING,
    BoardKind,
)
from placerd.simulation.loads import with_peak
from placerd.simulation.models import Workload, measured_workload
from placerd.simulation.traces import LINK_KINDS, Trace
from placerd.simulation.world import SATURATING, FanFailure, NodeSetup, Scenario

DURATION_S = 180.0
LEARNING_S = 1800.0
# More than the head can do alone, and less than two such boards can.
LOAD_PEAK_RATIO = 1.5

_ROUND_TRIP_MS = {"gigabit": 0.4, "campus": 4, "office": 6, "cafe": 10, "bus": 40, "tram": 40}


class Case(Struct, frozen=True, kw_only=True):
    """A scenario without its objective and its luck."""

    name: str
    model: str
    head: NodeSetup
    peers: tuple[tuple[NodeSetup, str], ...]
    """Each with its kind of link."""
    precision: Precision = "exact"
    keep_input_local: bool = False
    limit_c: float = 75.0
    latency_load: float
    energy_load: float
    """Like `latency_load`, a camera's rate over what a cool head could do alone."""


def _board(name: str, kind: BoardKind, cooling: str, ambient_rise_c: float = 0.0) -> NodeSetup:
    # No log of a Pi 5 was at hand. It makes about half as much heat again as a Pi 4.
    heat_ratio = 1.5 if kind is PI5 else 1.0
    return NodeSetup(
        name=name,
        kind=kind,
        cooling=COOLINGS[cooling].scaled(heat_ratio),
        ambient_rise_c=Trace.constant(ambient_rise_c),
        warmth_ratio=0.7,
    )


_SUN_ON_THE_WINDOW = Trace((0.0, 40.0, 130.0), (6.0, 16.0, 6.0))
_BACKUP_JOB = Trace((0.0, 50.0, 100.0), (0.0, 0.45, 0.0))
_FAN_STOPS = FanFailure(COOLINGS["rpi4b-icetower-fan-off"], start_s=20.0)

CASES = (
    Case(
        name="desk",
        model="resnet18",
        head=replace(_board("head", PI4, "rpi4b-stock"), ambient_rise_c=_SUN_ON_THE_WINDOW),
        peers=((_board("peer1", PI4, "rpi4b-stock", 6), "gigabit"),),
        latency_load=0.7,
        energy_load=1.1,
    ),
    Case(
        name="office",
        model="resnet50",
        head=_board("head", PI4, "rpi4b-stock", 8),
        peers=(
            (replace(_board("peer1", PI4, "rpi4b-flirc"), other_load_ratio=_BACKUP_JOB), "office"),
        ),
        precision="int8",
        latency_load=0.6,
        energy_load=0.9,
    ),
    Case(
        name="campus",
        model="resnet50",
        head=_board("head", PI5, "rpi4b-stock"),
        peers=((_board("peer1", PI5, "rpi4b-flirc"), "campus"),),
        precision="float16",
        keep_input_local=True,
        latency_load=0.8,
        energy_load=1.0,
    ),
    Case(
        name="cabinet",
        model="efficientnet_b0",
        head=replace(
            _board("head", PI4_BOOSTED, "rpi4b-icetower-fan-on", 26), fan_failure=_FAN_STOPS
        ),
        peers=((_board("peer1", PI4_BOOSTED, "rpi4b-icetower-fan-on", 26), "gigabit"),),
        limit_c=65.0,
        latency_load=0.5,
        energy_load=0.7,
    ),
    Case(
        name="bus",
        model="resnet18",
        head=_board("head", PI4, "rpi4b-flirc", 10),
        peers=(
            (
                NodeSetup(name="peer1", kind=GPU_SERVER, cooling=SERVER_COOLING, has_cpufreq=False),
                "bus",
            ),
        ),
        precision="float16",
        latency_load=0.6,
        energy_load=1.3,
    ),
    Case(
        name="drawer",
        model="mobilenet_v2",
        head=_board("head", PI3, "rpi3b+-flirc", 8),
        peers=(
            (_board("peer1", PI4, "rpi4b-stock", 8), "cafe"),
            (_board("peer2", PI5, "rpi4b-stock"), "tram"),
        ),
        precision="int8",
        latency_load=0.7,
        energy_load=1.2,
    ),
)


def evaluation_scenarios(
    objective: Objective,
    seed: int,
    *,
    traces: Sequence[Trace] = (),
    workloads: Sequence[Workload] = (),
    loads: Sequence[Trace] = (),
    load_peak_ratio: float = LOAD_PEAK_RATIO,
    duration_s: float = DURATION_S,
) -> tuple[Scenario, ...]:
    """One for each case. Traces, workloads and loads take the place of the built-in ones.

    A load is scaled so that its peak is `load_peak_ratio` times what a cool head does alone.
    """
    scenarios = []
    for index, case in enumerate(CASES):
        rng = np.random.default_rng((seed, index))
        workload = measured_workload(case.model)
        if workloads:
            workload = workloads[(seed * len(CASES) + index) % len(workloads)]
        peers = (_linked(peer, link, rng, traces) for peer, link in case.peers)
        load = case.latency_load if objective == "latency" else case.energy_load
        head_fps = workload.capacity_fps(case.head.kind)
        camera_fps = load * head_fps
        goal = Goal(
            objective=objective,
            target_fps=camera_fps if objective == "energy" and not loads else None,
            transfer_precision=case.precision,
            keep_input_local=case.keep_input_local,
        )
        scenario = Scenario(
            name=case.name,
            goal=goal,
            workload=workload,
            nodes=(case.head, *peers),
            offered_fps=SATURATING if objective == "throughput" else Trace.constant(camera_fps),
            temperature_limit_c=case.limit_c,
            duration_s=duration_s,
        )
        if loads:
            replayed = with_peak(loads[(seed + index) % len(loads)], load_peak_ratio * head_fps)
            offered = _entered_at_random(replayed, rng) if seed else _entered(replayed, duration_s)
            scenario = replace(scenario, offered_fps=offered, latency_from_arrival=True)
        scenarios.append(scenario)
    return tuple(scenarios)


def _entered(load: Trace, duration_s: float) -> Trace:
    """At its start, or at its first frames if the run would otherwise be empty."""
    first = int(np.flatnonzero(load.values)[0])
    return load if load.starts_s[first] < duration_s else load.from_sample(first)


def _entered_at_random(load: Trace, rng: np.random.Generator) -> Trace:
    """At a sample with frames, so that no run is empty."""
    return load.from_sample(int(rng.choice(np.flatnonzero(load.values))))


def _linked(
    peer: NodeSetup, link: str, rng: np.random.Generator, traces: Sequence[Trace] = ()
) -> NodeSetup:
    if traces:
        chosen = traces[int(rng.integers(len(traces)))]
        mbps = chosen.from_sample(int(rng.integers(len(chosen.values))))
    else:
        mbps = LINK_KINDS[link].draw(rng, DURATION_S)
    return replace(peer, link_mbps=mbps, round_trip_ms=_ROUND_TRIP_MS[link])


def unmodelled_scenarios(seed: int = 0) -> dict[str, Scenario]:
    """Three things that the cost model does not describe, so that only learning can find them."""
    rng = np.random.default_rng(seed)

    def pair(name: str, board: NodeSetup, link: str) -> Scenario:
        return Scenario(
            name=name,
            goal=Goal(),
            workload=measured_workload("resnet18"),
            nodes=(board, _linked(replace(board, name="peer1"), link, rng)),
            duration_s=LEARNING_S,
        )

    # Every 20 s, as when a lift or a machine passes: a short slide, a trough, a sudden return.
    fade = [60.0] * 9 + [40.0, 20.0, 8.0] + [1.5] * 8
    fading = pair("fading-link", _board("head", PI4, "rpi4b-flirc"), "campus")
    mbps = np.tile(fade, 9) * rng.lognormal(0, 0.08, 9 * len(fade))
    peer = replace(fading.nodes[1], link_mbps=Trace.evenly(mbps.tolist()))

    enclosure = pair("enclosure", _board("head", PI5, "rpi4b-stock"), "gigabit")
    # Under full load the board draws 5.7 W at its top level and 5.4 W one level down.
    weak_supply = replace(_board("head", PI4_BOOSTED, "rpi4b-flirc"), supply_w=5.5)
    scenarios = (
        replace(fading, nodes=(fading.nodes[0], peer)),
        replace(enclosure, enclosure_c_per_w=2.5),
        pair("under-voltage", weak_supply, "gigabit"),
    )
    return {scenario.name: scenario for scenario in scenarios}
