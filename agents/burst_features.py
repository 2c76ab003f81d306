"""The features of version 2: how ready a candidate is for a burst, and whether one is likely."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placerd.agents.history import log_ratio
from placerd.core.objectives import reference_ms
from placerd.core.observation import NodeView, Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.prediction import Candidate
from placerd.core.search.search import STANDBY_SHARE

# A raised clock stays up for about this long under ondemand.
SHORT_FADE_S = 5.0
LONG_FADE_S = 30.0
# Of the peak. Rounding to whole frames alone can put a steady load this far below it.
FULL_WEIGHT_FROM_RATIO = 0.8
LEAST_WEIGHT = 0.15


class Readiness(NamedTuple):
    """Rates are compared as logarithms of their ratios."""

    has_warm_route: bool
    low_floor: bool
    needs_building: bool
    capacity_over_peak: float
    capacity_over_latest: float
    burst_over_peak: float
    burst_over_latest: float
    burst_over_best: float
    """Against the candidate that can take the most."""
    frames_short_at_peak: float
    used_nodes_ratio: float
    mean_ceiling: float
    ceiling_over_favourite: float
    share: float
    """Of the boards' time, as a mean over the nodes that it uses, like the next."""
    others_above_ceiling: float


class LoadContext(NamedTuple):
    """The same for every candidate. Rates are shares of the recent peak."""

    backlog: float
    waiting_ratio: float
    undelivered_ratio: float
    just_surged: float
    surge_frequency: float
    paused: bool
    just_heard: float
    lately_heard: float
    latest: float
    recent: float
    usual: float
    required: float
    swing: float
    in_burst: bool
    spell_is_young: float
    spell_progress: float
    peak_over_head: float
    peak_frames: float
    """In a second. The queue holds a few, so the more there are, the sooner it overflows."""
    has_target: bool
    one_at_a_time: bool
    head_share: float
    head_others_clock: float


def readiness_of(
    candidates: Sequence[Candidate], observation: Observation, planner: Planner
) -> Iterator[Readiness]:
    nodes, peak_fps = observation.nodes, planner.demand.peak_fps
    latest_fps = max(planner.load_shape.latest.value, peak_fps / 100)
    most_fps = max(candidate.burst_fps for candidate in candidates)
    others = {name: _others_clock(view) for name, view in nodes.items()}
    favourite_ceiling = _mean(_ceilings(candidates[0].plan, observation))
    ready = observation.ready_sessions
    for candidate in candidates:
        plan, burst_fps = candidate.plan, candidate.burst_fps
        capacity_fps, ceilings = candidate.prediction.capacity_fps, _ceilings(plan, observation)
        used, mean_ceiling = plan.nodes or {observation.head}, _mean(ceilings)
        yield Readiness(
            has_warm_route=any(route.share <= STANDBY_SHARE for route in plan.routes),
            low_floor=plan.low_floor,
            needs_building=not plan.sessions <= ready,
            capacity_over_peak=log_ratio(capacity_fps, peak_fps),
            capacity_over_latest=log_ratio(capacity_fps, latest_fps),
            burst_over_peak=log_ratio(burst_fps, peak_fps),
            burst_over_latest=log_ratio(burst_fps, latest_fps),
            burst_over_best=log_ratio(burst_fps, most_fps),
            frames_short_at_peak=math.log1p(max(0.0, peak_fps - burst_fps)) / 3,
            used_nodes_ratio=len(used) / len(nodes),
            mean_ceiling=mean_ceiling,
            ceiling_over_favourite=mean_ceiling - favourite_ceiling,
            share=math.fsum(nodes[name].share for name in used) / len(used),
            others_above_ceiling=math.fsum(max(0.0, others[n] - ceilings[n]) for n in used)
            / len(used),
        )


def load_context(observation: Observation, planner: Planner) -> LoadContext:
    traffic, shape, demand = observation.traffic, planner.load_shape, planner.demand
    head = observation.nodes[observation.head]

    def of_peak(fps: float) -> float:
        return min(fps / shape.peak_fps, 1.5) if shape.peak_fps else 0.0

    undelivered = max(0, traffic.offered_frames - traffic.delivered_frames - 1)
    return LoadContext(
        backlog=1 - 0.5**traffic.backlog_frames,
        waiting_ratio=traffic.waiting_s / ((traffic.waiting_s + traffic.latency_s) or 1.0),
        undelivered_ratio=undelivered / max(traffic.offered_frames, 1),
        just_surged=math.exp(-shape.since_surge_s / SHORT_FADE_S),
        surge_frequency=min(10 * shape.surges.value, 3.0),
        paused=demand.paused,
        just_heard=math.exp(-shape.silent_s / SHORT_FADE_S),
        lately_heard=math.exp(-shape.silent_s / LONG_FADE_S),
        latest=of_peak(shape.latest.value),
        recent=of_peak(shape.recent.value),
        usual=of_peak(shape.usual.value),
        required=of_peak(demand.required_fps),
        swing=of_peak(5 * shape.swing.value),
        in_burst=shape.in_burst,
        spell_is_young=math.exp(-shape.spell_s / SHORT_FADE_S),
        spell_progress=min(shape.spell_progress, 2.0),
        peak_over_head=log_ratio(shape.peak_fps, 1000 / reference_ms(observation.profile)),
        peak_frames=math.log1p(shape.peak_fps) / 3,
        has_target=observation.goal.target_fps is not None,
        one_at_a_time=demand.one_at_a_time,
        head_share=head.share,
        head_others_clock=_others_clock(head),
    )


def score_weight(observation: Observation, planner: Planner) -> float:
    """How much this period's scores count. In a lull, their latency is that of few frames."""
    demand = planner.demand
    if observation.goal.objective != "latency" or not demand.peak_fps:
        return 1.0
    of_peak = 0.0 if demand.paused else demand.mean_fps / demand.peak_fps
    return min(max(of_peak / FULL_WEIGHT_FROM_RATIO, LEAST_WEIGHT), 1.0)


def _ceilings(plan: Plan, observation: Observation) -> dict[str, float]:
    return {
        name: view.board.spec.clock_ratio(plan.clocks.get(name, {}))
        for name, view in observation.nodes.items()
    }


def _others_clock(view: NodeView) -> float:
    return view.board.spec.clock_ratio(view.others_clocks) if view.others_clocks else 0.0


def _mean(by_node: dict[str, float]) -> float:
    """Importing `statistics` for this would cost the control process 0.3 MB."""
    return math.fsum(by_node.values()) / len(by_node)
