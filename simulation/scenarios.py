"""Random scenarios to train on. Their models, coolings and links are not the held-out ones."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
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
    PI5_FAN,
    PI5_HEAT_SINK,
    SERVER_COOLING,
    BoardKind,
    Cooling,
)
from placerd.simulation.loads import draw_load
from placerd.simulation.models import Workload, generate_workload, log_uniform, measured_workload
from placerd.simulation.traces import LINK_KINDS, Trace
from placerd.simulation.world import NOTHING, SATURATING, FanFailure, NodeSetup, Scenario

T = TypeVar("T")

OBJECTIVES: tuple[Objective, ...] = ("throughput", "latency", "energy")
DURATION_S = 240.0

TRAINING_COOLINGS = (
    "rpi3b-fasttech",
    "rpi3b-naked",
    "rpi4b-JohBod-kksb",
    "rpi4b-argon-one",
    "rpi4b-armor",
    "rpi4b-coolipi-fan-off",
    "rpi4b-coolipi-fan-on",
)
TRAINING_MODELS = (
    "googlenet",
    "mobilenet_v3_large",
    "regnet_y_800mf",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
)
TRAINING_LINKS = ("restr", "bicycle", "car", "foot", "train", "fast-ethernet")

_NODE_COUNTS = {1: 0.08, 2: 0.67, 3: 0.15, 4: 0.06, 6: 0.02, 8: 0.02}
_PRECISIONS: tuple[Precision, ...] = ("exact", "exact", "float16", "int8")


def training_scenario(
    rng: np.random.Generator, *, objective: Objective | None = None, node_count: int | None = None
) -> Scenario:
    """Anything from an idle lone board to eight hot ones on bad links."""
    objective = objective or _pick(rng, OBJECTIVES)
    node_count = node_count or int(rng.choice(list(_NODE_COUNTS), p=list(_NODE_COUNTS.values())))
    limit_c = _pick(rng, (60.0, 65.0, 70.0, 75.0, 75.0, 75.0, 80.0))
    workload = _workload(rng)
    head = _node(rng, "head", _pick(rng, (PI3, PI4, PI4, PI4_BOOSTED, PI5, PI5)), limit_c)
    peers = [_peer(rng, f"peer{index}", head.kind, limit_c) for index in range(1, node_count)]

    nodes = (head, *peers)
    if rng.random() < 0.2:
        nodes = tuple(_shared(rng, node, node is head) for node in nodes)

    goal, offered_fps = _demand(rng, objective, workload, head.kind, node_count)
    return Scenario(
        name="training",
        goal=goal,
        workload=workload,
        nodes=nodes,
        offered_fps=offered_fps,
        source_count=_pick(rng, (1, 1, 1, 2, 4)),
        temperature_limit_c=limit_c,
        overlap_ratio=rng.uniform(0.7, 1.0),
        period_s=_pick(rng, (0.5, 1.0, 1.0, 1.0)),
        duration_s=DURATION_S,
    )


def _pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def _workload(rng: np.random.Generator) -> Workload:
    generated = generate_workload(rng)
    if rng.random() < 0.7:
        return generated
    return replace(generated, costs=measured_workload(_pick(rng, TRAINING_MODELS)).costs)


def _spells(rng: np.random.Generator, usual: float, low: float, high: float) -> Trace:
    """The usual value, and between stretches of it another from `low` to `high`."""
    lengths_s = rng.uniform(10, 70, 8)
    values = (rng.uniform(low, high) if index % 2 else usual for index in range(len(lengths_s)))
    ends_s = np.cumsum(lengths_s).tolist()
    return Trace((0.0, *ends_s[:-1]), tuple(values), ends_s[-1])


def _shared(rng: np.random.Generator, node: NodeSetup, is_head: bool) -> NodeSetup:
    """Other models take a part of the board, always or now and then, and hold its clock up."""
    if rng.random() < (0.6 if is_head else 0.1):
        return node
    share = _spells(rng, _pick(rng, (1.0, rng.uniform(0.3, 0.95))), 0.3 if is_head else 0.05, 0.9)
    clock_ratio = _pick(rng, (1.0, rng.uniform(0.4, 1.0)))
    asked = tuple(clock_ratio if value < 1 else 0.0 for value in share.values)
    return replace(node, share=share, others_clock_ratio=replace(share, values=asked))


def _cooling(rng: np.random.Generator, kind: BoardKind) -> Cooling:
    if kind is PI5 and rng.random() < 0.5:
        return _pick(rng, (PI5_HEAT_SINK, PI5_FAN))
    if rng.random() < 0.25:
        # Small and light: it reaches its temperature in seconds.
        return Cooling(45.0, rng.uniform(0, 6), 2.0, rng.uniform(15, 45), log_uniform(rng, 5, 30))
    measured = COOLINGS[_pick(rng, (*TRAINING_COOLINGS, "rpi3b-naked", "rpi3b-naked"))]
    return measured.scaled(rng.uniform(0.7, 1.5))


def _node(rng: np.random.Generator, name: str, kind: BoardKind, limit_c: float) -> NodeSetup:
    cooling = _cooling(rng, kind)
    # Half the boards stand where full load would take them near the limit or past it.
    headroom_ratio = rng.uniform(0.55, 1.1) if rng.random() < 0.5 else rng.uniform(1.1, 2.5)
    headroom_c = headroom_ratio * cooling.rise_c
    ambient_c = max(-15.0, limit_c - max(headroom_c, 9.0) - cooling.idle_c)
    changes = rng.random() < 0.3
    ambient = _spells(rng, ambient_c, ambient_c - 8, ambient_c + 8)
    without_fan = replace(cooling, case_rise_c=cooling.case_rise_c + rng.uniform(10, 30))
    if cooling is PI5_FAN:
        without_fan = PI5_HEAT_SINK
    stops_s = rng.uniform(0, DURATION_S * 0.7)
    failure = FanFailure(without_fan, stops_s, stops_s + rng.uniform(20, DURATION_S))
    return NodeSetup(
        name=name,
        kind=kind,
        cooling=cooling,
        ambient_rise_c=ambient if changes else Trace.constant(ambient_c),
        warmth_ratio=rng.uniform(0, 1),
        fan_failure=failure if rng.random() < 0.2 else None,
        other_load_ratio=_spells(rng, 0.0, 0.1, 0.6) if rng.random() < 0.25 else NOTHING,
        has_cpufreq=rng.random() > 0.06,
        has_sensor=rng.random() > 0.02,
    )


def _peer(rng: np.random.Generator, name: str, head: BoardKind, limit_c: float) -> NodeSetup:
    kind = head if rng.random() < 0.6 else _pick(rng, (PI3, PI4, PI4_BOOSTED, PI5, PI5, GPU_SERVER))
    if kind is GPU_SERVER:
        node = NodeSetup(name=name, kind=kind, cooling=SERVER_COOLING, has_cpufreq=False)
    else:
        node = _node(rng, name, kind, limit_c)
    return replace(node, link_mbps=_link(rng), round_trip_ms=log_uniform(rng, 0.3, 30))


def _link(rng: np.random.Generator) -> Trace:
    kind = LINK_KINDS[_pick(rng, TRAINING_LINKS)]
    trace = replace(kind, median_mbps=log_uniform(rng, 4, 900)).draw(rng, DURATION_S)
    if rng.random() < 0.75:
        return trace
    bad_spells = _spells(rng, 1.0, 0.02, 0.4)
    samples = zip(trace.starts_s, trace.values, strict=True)
    return Trace.evenly(mbps * bad_spells.at(time_s) for time_s, mbps in samples)


def _demand(
    rng: np.random.Generator,
    objective: Objective,
    workload: Workload,
    head: BoardKind,
    node_count: int,
) -> tuple[Goal, Trace]:
    """What the head can do by itself sets the scale."""
    goal = Goal(
        objective=objective,
        transfer_precision=_pick(rng, _PRECISIONS),
        keep_input_local=rng.random() < 0.15,
    )
    head_fps, helpers = workload.capacity_fps(head), min(node_count, 4) - 1
    if rng.random() < (0.5 if objective == "throughput" else 0.04):
        offered, rate_fps = SATURATING, rng.uniform(0.3, 1.5) * head_fps
        target_chance = 1.0
    elif rng.random() < 0.72:
        rate_fps = rng.uniform(0.4, 1.5 + 0.7 * helpers) * head_fps
        offered, target_chance = draw_load(rng).scaled(rate_fps), 0.06
    else:
        rate_fps = rng.uniform(0.1, 1.05 + 0.45 * helpers) * head_fps
        steady, changing = Trace.constant(rate_fps), _spells(rng, rate_fps, 0, 1.3 * rate_fps)
        offered, target_chance = _pick(rng, (steady, steady, steady, changing)), 0.4
    if objective != "throughput" and rng.random() < target_chance:
        goal = replace(goal, target_fps=rate_fps)
    if offered is not SATURATING and objective != "latency" and rng.random() < 0.12:
        goal = replace(goal, max_latency_ms=workload.alone_ms(head) * rng.uniform(1.3, 4))
    return goal, offered
