"""The Prometheus metrics, built from one snapshot, so that what has gone leaves no series."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from placerd.core.board import Cap, ThrottleReason
from placerd.core.latencies import LATENCY_BUCKETS_S
from placerd.core.prediction import Bottleneck
from placerd.daemon.status.status import ModelState, Status, Totals

Value = float | None
"""None is no data, and makes no series."""
Series = Mapping[Any, Value]
"""By the value of the one label, or by a tuple of the labels' values."""

_HERTZ_PER_MHZ = 1e6
_BYTES_PER_MEGABIT = 1e6 / 8


def metric_families(status: Status, totals: Totals) -> Iterator[Metric]:
    for group in (
        _node,
        _board,
        _fans,
        _links,
        _plan,
        _frames,
        _models,
        _latencies,
        _caps,
        _sources,
        _agent,
        _health,
    ):
        yield from group(status, totals)


def _node(status: Status, _: Totals) -> Iterator[Metric]:
    model = status.model.name if status.model else ""
    identity = (status.node, status.cluster, status.software, status.role, model)
    yield _gauge("info", "Who this node is.", {identity: 1}, "node cluster version role model")
    deciding = (status.policy, status.objective)
    yield _gauge("policy_info", "What decides, and for what.", {deciding: 1}, "policy objective")
    engines = {(name, each.engine): 1 for name, each in status.engines.items()}
    yield _gauge("engine_info", "What a model runs on here.", engines, "model engine")
    yield _gauge("paused", "1 while paused by an operator.", status.paused)


def _board(status: Status, totals: Totals) -> Iterator[Metric]:
    clocks: dict[tuple[str, ...], Value] = {}
    for domain in status.frequency_domains:
        clocks[domain.name, "actual"] = _scaled(domain.actual_mhz, _HERTZ_PER_MHZ)
        clocks[domain.name, "limit"] = _scaled(domain.limit_mhz, _HERTZ_PER_MHZ)
    reasons = _flags(get_args(ThrottleReason), status.throttled)
    yield _gauge("temperature_celsius", "The CPU's temperature.", status.temperature_c)
    yield _gauge("temperature_limit_celsius", "The guard's limit.", status.temperature_limit_c)
    yield _gauge("cpu_frequency_hertz", "The real clock and its ceiling.", clocks, "domain kind")
    yield _gauge("cpu_load_ratio", "Of all CPUs, by all programs.", status.load_ratio)
    yield _gauge("memory_available_bytes", "Free for new work.", status.memory_available_bytes)
    yield _gauge("throttled", "1 while the firmware throttles for this reason.", reasons, "reason")
    yield _counter("energy_joules", "Used by this board.", totals.energy_j, "source")
    yield _gauge("guard_active", "1 while the guard holds the clock down.", bool(status.guard))
    yield _gauge("shedding", "1 while too hot to take any work.", status.shedding)
    yield _counter("guard_interventions", "Times the guard stepped in.", totals.guard_interventions)


def _fans(status: Status, _: Totals) -> Iterator[Metric]:
    speeds = {fan.name: fan.rpm for fan in status.fans}
    duties = {fan.name: fan.duty_ratio for fan in status.fans}
    stopped = {fan.name: fan.stopped for fan in status.fans}
    yield _gauge("fan_speed_rpm", "Turns per minute.", speeds, "fan")
    yield _gauge("fan_duty_ratio", "How hard the kernel drives the fan.", duties, "fan")
    yield _gauge("fan_stopped", "1 for a fan that does not turn when driven.", stopped, "fan")


def _links(status: Status, _: Totals) -> Iterator[Metric]:
    rates = {peer.node: _scaled(peer.bandwidth_mbps, _BYTES_PER_MEGABIT) for peer in status.peers}
    trips = {peer.node: _scaled(peer.round_trip_ms, 1e-3) for peer in status.peers}
    yield _gauge("peers", "Other nodes of the cluster that are alive.", len(status.peers))
    yield _gauge("link_bandwidth_bytes_per_second", "From here to a peer.", rates, "peer")
    yield _gauge("link_round_trip_seconds", "To a peer and back.", trips, "peer")
    demands = {guest.head: guest.demand_ratio for guest in status.guests}
    shares = {guest.head: guest.share_ratio for guest in status.guests}
    yield _gauge("guest_demand_ratio", "Of this board's time, what a head wants.", demands, "head")
    yield _gauge("guest_share_ratio", "Of this board's time, what it may have.", shares, "head")
    yield _gauge("broker_connected", "1 while connected to the broker.", status.broker_connected)


def _plan(status: Status, totals: Totals) -> Iterator[Metric]:
    plan = status.plan
    shares: dict[str, float] = {}
    # Two routes that differ only in a codec have one label.
    for route in plan.routes if plan else ():
        shares[route.label] = shares.get(route.label, 0) + route.share
    predicted = plan.predicted if plan else None
    causes = _flags(get_args(Bottleneck), [predicted.bottleneck]) if predicted else {}
    yield _gauge("route_share_ratio", "Each route's share of the frames.", shares, "route")
    yield _gauge(
        "split_block", "Blocks on the head, in the largest route.", plan.split if plan else None
    )
    yield _gauge("bottleneck", "1 for what holds the plan back.", causes, "cause")
    yield _counter("resplits", "Changes of the routes.", totals.resplits)


def _frames(status: Status, totals: Totals) -> Iterator[Metric]:
    frames = status.frames
    outcomes = {"delivered": frames.delivered, "failed": frames.failed, "dropped": frames.dropped}
    yield _counter(
        "frames", "Frames that entered here.", outcomes if status.model else {}, "outcome"
    )
    yield _counter("frame_reruns", "Frames run again after a peer failed.", frames.rerun)
    yield _counter("stage_frames", "Frames computed here, for any head.", frames.computed_here)
    yield _counter("stage_compute_seconds", "Time spent on them.", totals.stage_compute_s)
    yield _gauge("queue_frames", "Frames waiting in the worker.", totals.queue_depths, "queue")
    yield _gauge("target_frames_per_second", "The target rate.", status.target_fps)
    yield _gauge("target_met", "1 while the targets are met.", status.target_met)
    yield _counter("target_missed_seconds", "Time with a target missed.", totals.target_missed_s)


def _models(status: Status, _: Totals) -> Iterator[Metric]:
    def each(value: Callable[[ModelState], Value]) -> Series:
        return {name: value(model) for name, model in status.models.items()}

    models = status.models.items()
    identities = {(name, m.name, m.revision or "", m.objective): 1 for name, m in models}
    frames = {
        (name, outcome): getattr(model.frames, outcome)
        for name, model in models
        for outcome in ("delivered", "failed", "dropped")
    }
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for name, model in models:
        for route in model.plan.routes if model.plan else ():
            shares[name, route.label] += route.share
    refused = each(lambda model: bool(model.error and model.revision))
    yield _gauge("model_info", "What is in service.", identities, "model file revision objective")
    yield _gauge("model_up", "1 while it gives good results.", each(lambda m: m.ready), "model")
    yield _counter("model_frames", "What became of a model's frames.", frames, "model outcome")
    yield _gauge("model_route_share_ratio", "Of a model's frames.", shares, "model route")
    yield _gauge("model_target_met", "1 while it is met.", each(lambda m: m.target_met), "model")
    yield _counter("model_swaps", "New revisions that took over.", each(lambda m: m.swaps), "model")
    yield _gauge("model_swap_refused", "1 while the config's file is refused.", refused, "model")


def _sources(status: Status, _: Totals) -> Iterator[Metric]:
    up = {name: source.up for name, source in status.sources.items()}
    stopped = {name: source.stopped for name, source in status.sources.items()}
    motion = {name: source.motion for name, source in status.sources.items()}
    counts = {
        (name, label): count
        for name, source in status.sources.items()
        for label, count in source.counts.items()
    }
    frames = {
        (name, outcome): count
        for name, source in status.sources.items()
        for outcome, count in source.frames.items()
    }
    yield _gauge("source_up", "1 while a source's frames give good results.", up, "source")
    yield _gauge("source_stopped", "1 while stopped by an operator.", stopped, "source")
    yield _gauge("source_motion", "1 while a source sees motion.", motion, "source")
    yield _gauge("source_objects", "A source's steady counts.", counts, "source label")
    yield _counter("source_frames", "What became of a source's frames.", frames, "source outcome")


def _agent(_: Status, totals: Totals) -> Iterator[Metric]:
    yield SummaryMetricFamily(
        "placerd_decision_duration_seconds",
        "Time to choose a plan.",
        count_value=totals.decisions,
        sum_value=totals.decision_s,
    )
    yield _gauge("agent_reward", "The latest period's reward.", totals.reward)
    yield _gauge("agent_loss", "The latest loss, while learning on the device.", totals.loss)


def _health(status: Status, totals: Totals) -> Iterator[Metric]:
    problems = {problem.code: 1 for problem in status.problems}
    yield _counter("tick_overruns", "Ticks longer than the period.", totals.tick_overruns, "loop")
    yield _gauge("tick_age_seconds", "Since a loop last finished.", totals.tick_age_s, "loop")
    yield _counter("worker_restarts", "Restarts of the worker process.", totals.worker_restarts)
    yield _gauge("ready", "1 while this node can give good results.", status.ready)
    yield _gauge("problem", "1 for each problem that the status lists.", problems, "code")


def _latencies(_: Status, totals: Totals) -> Iterator[Metric]:
    yield HistogramMetricFamily(
        "placerd_frame_latency_seconds",
        "From setting out on a route to the result.",
        buckets=_buckets(totals.latency_counts),
        sum_value=totals.latency_s,
    )
    by_model = HistogramMetricFamily(
        "placerd_model_latency_seconds", "From a frame's arrival to its result.", labels=["model"]
    )
    for model, (counts, sum_s) in totals.model_latencies.items():
        by_model.add_metric([model], _buckets(counts), sum_s)
    yield by_model


def _caps(status: Status, _: Totals) -> Iterator[Metric]:
    rates = {name: model.max_fps for name, model in status.models.items()}
    holding = _flags(get_args(Cap), status.capped_by)
    yield _gauge("max_power_watts", "The cap on this board's power.", status.max_power_w)
    yield _gauge("capped", "1 while this cap holds the board back.", holding, "cap")
    yield _gauge("model_max_frames_per_second", "The cap on a model's rate.", rates, "model")


def _buckets(counts: tuple[int, ...]) -> list[tuple[str, float]]:
    bounds = [*map(str, LATENCY_BUCKETS_S), "+Inf"]
    return list(zip(bounds, itertools.accumulate(counts or [0] * len(bounds)), strict=True))


def _gauge(name: str, meaning: str, values: Value | Series, labels: str = "") -> Metric:
    return _filled(GaugeMetricFamily(f"placerd_{name}", meaning, labels=labels.split()), values)


def _counter(name: str, meaning: str, values: Value | Series, labels: str = "") -> Metric:
    return _filled(CounterMetricFamily(f"placerd_{name}", meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Value | Series) -> Metric:
    for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric([labels] if isinstance(labels, str) else labels, float(value))
    return family


def _flags(names: Iterable[str], raised: Iterable[str]) -> dict[str, float]:
    return dict.fromkeys(names, 0.0) | dict.fromkeys(raised, 1.0)


def _scaled(value: Value, factor: float) -> Value:
    return None if value is None else value * factor
