"""`evaluate --live`: the policies take short turns on a running cluster."""

import bisect
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.core.plan import Plan, Route
from placerd.core.validation import routes_can_run
from placerd.simulation.evaluation.evaluation import (
    HELD_OUT_LOADS,
    EvaluationSettings,
    entrants_for,
)
from placerd.simulation.evaluation.live_summary import AS_FOUND, live_summary
from placerd.simulation.evaluation.rivals import Entrant, RivalRun, player_for
from placerd.simulation.evaluation.scores import ScoredRun
from placerd.simulation.held_out import LOAD_PEAK_RATIO
from placerd.simulation.held_out_loads import held_out_loads
from placerd.simulation.loads import read_load, with_peak
from placerd.simulation.simulator.cluster import Outcome
from placerd.simulation.simulator.episode import Step, run_episode
from placerd.simulation.simulator.live import LiveCluster
from placerd.simulation.simulator.live_camera import LiveCamera, arrival_times_s
from placerd.simulation.traces import Trace

# Well under the minute or two in which a board follows a change of heat.
ROUND_S = 15.0
# Before each turn, for the last policy's plan to leave. Nothing is counted meanwhile.
SETTLING_PERIODS = 2
MEASURING_PERIODS = 4

Play = Callable[[float], RivalRun]


class LiveNode(Struct, frozen=True, kw_only=True):
    """How to reach the head, and which of its models to evaluate."""

    control_socket: Path
    frame_socket: Path
    period_s: float
    model: str | None = None


class _Unpinned:
    """A cluster on which the daemon's own policy decides."""

    def __init__(self, cluster: LiveCluster) -> None:
        self._cluster = cluster

    def observe(self) -> Observation:
        return self._cluster.observe()

    def step(self, _plan: Plan, _decide: object = None, /) -> Outcome:
        self._cluster.release()
        return self._cluster.count_period()


def evaluate_live(
    settings: EvaluationSettings, node: LiveNode, *, on_progress: Callable[[int, int], None]
) -> tuple[list[ScoredRun], str]:
    """Each policy's turns as one run, and a paragraph on what they show."""
    entrants, load = _entrants(settings), _load(settings)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        cluster = LiveCluster(node.control_socket, period_s=node.period_s, model=node.model)
        stack.enter_context(cluster)
        plays = {entrant.label: _play_for(entrant, cluster) for entrant in entrants}
        camera = stack.enter_context(LiveCamera(node.frame_socket, node.model)) if load else None
        if camera and load and (peak_ratio := _peak_ratio(settings)):
            load = with_peak(load, peak_ratio * _alone_fps(cluster, camera, node.period_s))

        count = math.ceil(settings.duration_s / max(ROUND_S, 4 * node.period_s))
        round_s = node.period_s * max(1, round(settings.duration_s / count / node.period_s))
        turns: dict[str, list[RivalRun]] = {label: [] for label in plays}
        for done, (number, label) in enumerate(turn_order(list(plays), count)):
            on_progress(done, count * len(plays))
            turn = _Turn(cluster, plays[label], node.period_s, number * round_s, round_s)
            turns[label].append(turn.with_camera(camera, load) if camera and load else turn.run())

        observation = cluster.observe()
    sources = {view.board.reading.power_source for view in observation.nodes.values()}
    summary = live_summary(
        {label: [run.steps for run in runs] for label, runs in turns.items()},
        own_policy=cluster.own_policy,
        boards=len(observation.nodes),
        power_is_measured=sources == {"measured"},
    )
    objective = observation.goal.objective
    trials = [ScoredRun.of(e, _joined(turns[e.label]), objective, "live", seed=0) for e in entrants]
    return trials, summary


def turn_order(labels: Sequence[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Every other round runs backwards, so that a warming board is no one's handicap."""
    for number in range(rounds):
        for label in reversed(labels) if number % 2 else labels:
            yield number, label


class _Turn:
    """One policy's part of one round."""

    def __init__(
        self, cluster: LiveCluster, play: Play, period_s: float, start_s: float, duration_s: float
    ) -> None:
        self._cluster = cluster
        self._play = play
        self._period_s = period_s
        self._start_s = start_s
        self._duration_s = duration_s
        self._settling_s = SETTLING_PERIODS * period_s

    def run(self) -> RivalRun:
        self._play_for(self._settling_s)
        return self._play_for(self._duration_s)

    def with_camera(self, camera: LiveCamera, load: Trace) -> RivalRun:
        """Every policy of a round is offered the same frames, and those before them to settle."""

        def offer(start_s: float, duration_s: float) -> list[float]:
            offsets_s, now_s = arrival_times_s(load, start_s, duration_s), time.monotonic()
            times_s = [now_s + offset_s for offset_s in offsets_s]
            camera.offer(times_s)
            return times_s

        offer(max(0.0, self._start_s - self._settling_s), self._settling_s)
        self._play_for(self._settling_s)
        began_s = self._cluster.observe().time_s
        times_s = offer(self._start_s, self._duration_s)
        run = self._play_for(self._duration_s)
        # A turn that ran a little long must not seem slower for the same frames.
        scale = self._duration_s / run.steps[-1].time_s
        timed = [
            replace(step, time_s=scale * step.time_s, duration_s=scale * step.duration_s)
            for step in run.steps
        ]
        steps = _as_the_camera_saw(timed, began_s, times_s, camera.finish())
        return replace(run, steps=list(steps))

    def _play_for(self, duration_s: float) -> RivalRun:
        # A daemon's periods end a little early or late.
        return self._play(duration_s - self._period_s / 2)


def _as_the_camera_saw(
    steps: Sequence[Step], began_s: float, times_s: list[float], latencies_s: dict[float, float]
) -> Iterator[Step]:
    """Each frame counts in the step in which it was due. The daemon never sees a dropped one."""
    ends = [bisect.bisect_right(times_s, began_s + step.time_s) for step in steps[:-1]]
    for step, first, end in zip(steps, [0, *ends], [*ends, len(times_s)], strict=True):
        delivered_ms = [1000 * latencies_s[s] for s in times_s[first:end] if s in latencies_s]
        outcome = replace(
            step.outcome,
            fps=len(delivered_ms) / step.duration_s,
            wanted_fps=(end - first) / step.duration_s,
            latency_ms=statistics.fmean(delivered_ms) if delivered_ms else None,
            latencies=tuple((1, ms) for ms in delivered_ms),
        )
        yield replace(step, outcome=outcome)


def _joined(runs: Sequence[RivalRun]) -> RivalRun:
    steps: list[Step] = []
    for run in runs:
        before_s = steps[-1].time_s if steps else 0.0
        steps += [replace(step, time_s=before_s + step.time_s) for step in run.steps]
    # A player's ratio covers all its turns so far.
    return RivalRun(steps, runs[-1].departure_ratio)


def _entrants(settings: EvaluationSettings) -> list[Entrant]:
    if seers := {"foresight", "static"}.intersection(settings.policies):
        raise PlacerdError(f"{min(seers)} needs the future, which only a simulation has")
    entrants = entrants_for([p for p in settings.policies if p != AS_FOUND], settings.checkpoints)
    if AS_FOUND in settings.policies:
        entrants.append(Entrant(label=AS_FOUND, policy="local"))
    return [replace(entrant, reward=settings.reward) for entrant in entrants]


def _play_for(entrant: Entrant, cluster: LiveCluster) -> Play:
    """The daemon runs its own policy itself, with what it has learned and at its own pace."""
    if entrant.label == AS_FOUND:
        plan = _as_found(cluster.observe())
        return lambda duration_s: RivalRun(
            list(run_episode(cluster, lambda _: plan, duration_s, entrant.own_reward))
        )
    if entrant.label == cluster.own_policy and entrant.checkpoint is None:
        return lambda duration_s: RivalRun(
            list(run_episode(_Unpinned(cluster), lambda o: o.plan, duration_s, entrant.own_reward))
        )
    return player_for(entrant, cluster, seed=0).play


def _as_found(observation: Observation) -> Plan:
    routes = (Route.whole(observation.head, observation.profile.block_count),)
    if not routes_can_run(routes, observation):
        raise PlacerdError(
            f"{observation.head} cannot run the whole model alone, which {AS_FOUND} and "
            "--load-peak need; choose other policies with --policy"
        )
    return Plan(routes)


def _load(settings: EvaluationSettings) -> Trace | None:
    if settings.load is None:
        return None
    return held_out_loads(0)[0] if _is_built_in(settings.load) else read_load(settings.load)


def _peak_ratio(settings: EvaluationSettings) -> float | None:
    """A recorded load is offered at its own rates, unless it is to be scaled."""
    has_no_rates = settings.load is not None and _is_built_in(settings.load)
    return settings.load_peak_ratio or (LOAD_PEAK_RATIO if has_no_rates else None)


def _is_built_in(load: Path) -> bool:
    return load == HELD_OUT_LOADS and not load.exists()


def _alone_fps(cluster: LiveCluster, camera: LiveCamera, period_s: float) -> float:
    plan = _as_found(cluster.observe())
    for _ in range(SETTLING_PERIODS):
        cluster.step(plan)
    return camera.flat_out_fps(min(MEASURING_PERIODS * period_s, ROUND_S))
