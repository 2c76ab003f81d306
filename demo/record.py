"""What was seen during the story."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from placerd.daemon.status.status import PlanStatus, Status
from placerd.demo.story import Chapter, Story

HEAD, PEER = NODES = ("head", "peer")
FPS_WINDOW_S = 2.0


class SecondCamera(Struct, frozen=True, kw_only=True):
    """The peer's own camera. Its counts are since the start."""

    delivered: int = 0
    dropped: int = 0
    fps: float = 0.0
    helped_ratio: float = 0.0
    """The head's part of the time that its latest frames took to compute."""
    plan: PlanStatus | None = None


class Moment(Struct, frozen=True, kw_only=True):
    elapsed_s: float
    chapter: Chapter
    status: Status
    """The head's."""
    temperature_c: dict[str, float]
    clock_mhz: dict[str, int]
    """By node, like `temperature_c`: the virtual boards' own truth."""
    ceiling_mhz: dict[str, int]
    """For each node whose guard has lowered it, as the policy last saw it."""
    fps: float
    delivered: int
    wrong: int
    """Of either camera."""
    second: SecondCamera = SecondCamera()

    @property
    def split(self) -> int | None:
        return self.status.plan.split if self.status.plan else None

    @property
    def agents_choice(self) -> bool:
        """Whether the policy had both boards at its disposal, and no operator had overruled it."""
        status = self.status
        forced = status.paused or status.overrides or status.shedding
        return not forced and any(peer.usable and not peer.shedding for peer in status.peers)

    @property
    def block_count(self) -> int:
        return (self.status.model and self.status.model.blocks) or 1

    @property
    def asked_mhz(self) -> dict[str, int]:
        """The plan's level for each node that it gives work. An idle node's says nothing."""
        if not (plan := self.status.plan):
            return {}
        working = {stage.node for route in plan.routes for stage in route.stages}
        return {
            node: round(mhz)
            for node in NODES
            if node in working
            for mhz in plan.clocks_mhz.get(node, {}).values()
        }

    @property
    def measured_mbps(self) -> float | None:
        return next((peer.bandwidth_mbps for peer in self.status.peers), None)


@dataclass
class Record:
    story: Story
    model_name: str
    alone_fps: float
    """Of one plain ONNX Runtime session on one core of this machine."""
    moments: list[Moment] = field(default_factory=list)

    def recent_fps(self, elapsed_s: float, delivered: int, count: Callable[[Moment], int]) -> float:
        """The rate of checked results, as the client sees it. `count` is an earlier `delivered`."""
        earlier = (m for m in reversed(self.moments) if m.elapsed_s <= elapsed_s - FPS_WINDOW_S)
        if not self.moments or elapsed_s <= self.moments[0].elapsed_s:
            return 0.0
        then = next(earlier, self.moments[0])
        return (delivered - count(then)) / (elapsed_s - then.elapsed_s)
