"""Ranks a model's splits without a running cluster, by the daemon's own cost model."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from placerd.core.board import BoardSpec, BoardState, PowerModel, Reading, Verdict
from placerd.core.cost.routes import usable_codecs
from placerd.core.observation import Goal, Link, NodeView, Observation, Traffic
from placerd.core.plan import Plan, Precision, Route
from placerd.core.planner import Planner
from placerd.core.profile import ModelProfile
from placerd.simulation.tables import SplitEstimate, SplitTable

ROUND_TRIP_MS = 2.0
PLENTY_OF_BYTES = 2**60
# So few frames that the latencies are those of an empty route.
TRICKLE_FPS = 1e-6
# A board that never heats and whose clock is its own affair.
_IDEAL_BOARD = BoardState(
    spec=BoardSpec(
        model="ideal", domains=(), power=PowerModel(idle_w=0.0, busy_w=0.0, clock_exponent=1.0)
    ),
    reading=Reading(
        temperature_c=None,
        actual_khz={},
        limit_khz={},
        load_ratio=0.0,
        memory_available_bytes=PLENTY_OF_BYTES,
        power_w=0.0,
        power_source="estimated",
    ),
    verdict=Verdict(),
    temperature_limit_c=75.0,
)


class Mix(Struct, frozen=True, kw_only=True):
    fps: float
    routes: tuple[Route, ...]


class Ranking(Struct, frozen=True, kw_only=True):
    model: str
    bandwidth_mbps: float
    alone_fps: float
    candidates: list[SplitEstimate]
    """Fastest first."""
    front: list[int]
    """The splits that no other beats in both latency and rate, by rising latency."""
    best_mix: Mix | None = None

    @property
    def title(self) -> str:
        return f"{self.model} at {self.bandwidth_mbps:g} Mbit/s"


class IdealCluster:
    """Nodes with ample memory and cooling, all on links of one bandwidth. The first is the head."""

    def __init__(
        self,
        profile: ModelProfile,
        slowness: dict[str, float],
        bandwidth_mbps: float,
        precision: Precision = "exact",
    ) -> None:
        head, *peers = slowness
        self._observation = Observation(
            time_s=0.0,
            head=head,
            goal=Goal(transfer_precision=precision),
            profile=profile,
            nodes={
                name: NodeView(board=_IDEAL_BOARD, memory_budget_bytes=PLENTY_OF_BYTES, slowness=s)
                for name, s in slowness.items()
            },
            links=tuple(
                Link(
                    sender=head,
                    receiver=peer,
                    bandwidth_bytes_per_s=bandwidth_mbps * 1e6 / 8,
                    round_trip_ms=ROUND_TRIP_MS,
                )
                for peer in peers
            ),
            plan=Plan((Route.whole(head, profile.block_count),)),
            traffic=Traffic(),
        )
        self.planner = Planner()
        self.planner.observe(self._observation)
        self.planner.foresee(offered_fps=TRICKLE_FPS)

    def estimates(self) -> list[SplitEstimate]:
        """Each split with the first peer, at its fastest codec, fastest first."""
        splits = range(self._observation.profile.block_count + 1)
        return sorted(map(self._estimate, splits), key=lambda estimate: -estimate.fps)

    def _estimate(self, split: int) -> SplitEstimate:
        observation = self._observation
        head, peer, *_ = observation.nodes
        options = []
        for codec in usable_codecs(observation, split):
            route = Route.cut(head, peer, split, observation.profile.block_count, codec)
            prediction = self.planner.predict(Plan((route,)))
            fps, latency_ms = prediction.capacity_fps, prediction.latency_ms
            options.append(SplitEstimate(split=split, fps=fps, latency_ms=latency_ms, codec=codec))
        return max(options, key=lambda option: option.fps)


def rank_profile(
    profile: ModelProfile, bandwidth_mbps: float, precision: Precision, peer_speed: float
) -> Ranking:
    slowness = {"head": 1.0, "peer": 1 / peer_speed}
    cluster = IdealCluster(profile, slowness, bandwidth_mbps, precision)
    estimates, best = cluster.estimates(), cluster.planner.shortlist()[0]
    return Ranking(
        model=profile.name,
        bandwidth_mbps=bandwidth_mbps,
        alone_fps=next(each.fps for each in estimates if each.split == profile.block_count),
        candidates=estimates,
        front=_front(estimates),
        best_mix=Mix(fps=best.prediction.capacity_fps, routes=best.plan.routes),
    )


def rank_table(table: SplitTable, bandwidth_mbps: float) -> Ranking:
    estimates = table.estimates(bandwidth_mbps)
    return Ranking(
        model=table.name,
        bandwidth_mbps=bandwidth_mbps,
        alone_fps=table.alone_fps,
        candidates=estimates,
        front=_front(estimates),
    )


def _front(estimates: Sequence[SplitEstimate]) -> list[int]:
    unbeaten: list[SplitEstimate] = []
    for estimate in sorted(estimates, key=lambda each: (each.latency_ms, -each.fps)):
        if not unbeaten or estimate.fps > unbeaten[-1].fps:
            unbeaten.append(estimate)
    return [estimate.split for estimate in unbeaten]


def plot_front(ranking: Ranking, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    estimates = ranking.candidates
    unbeaten = [each for each in reversed(estimates) if each.split in ranking.front]
    for points, style, colour, label in (
        (estimates, "o", "0.7", "splits"),
        (unbeaten, "o-", "C0", "front"),
    ):
        latencies_ms, rates = [p.latency_ms for p in points], [p.fps for p in points]
        axes.plot(latencies_ms, rates, style, color=colour, label=label)
    for each in estimates:
        place = (each.latency_ms, each.fps)
        axes.annotate(str(each.split), place, xytext=(4, 4), textcoords="offset points", size=8)
    axes.set(xlabel="latency (ms)", ylabel="frames/s")
    axes.set_ylim(0, 1.1 * estimates[0].fps)
    axes.set_title(f"{ranking.title}, predicted", parse_math=False)
    axes.legend()
    figure.savefig(path)
