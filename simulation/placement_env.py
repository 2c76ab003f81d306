"""A Gymnasium environment in which an agent gives each block of a model to a device, in turn."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from placerd.core.errors import PlacerdError
from placerd.core.objectives import reference_ms
from placerd.core.plan import MAX_NODES, Plan, Route, Stage
from placerd.core.profile import ModelProfile
from placerd.simulation.ranking import PLENTY_OF_BYTES, IdealCluster
from placerd.simulation.tables import SplitTable

Features = NDArray[np.float32]


class Device(Struct, frozen=True, kw_only=True):
    speed: float = 1.0
    """As a multiple of the machine on which the model was profiled."""
    memory_bytes: int = PLENTY_OF_BYTES

    def __post_init__(self) -> None:
        if not 0 < self.speed < math.inf:
            raise PlacerdError(f"a device's speed must be above zero, not {self.speed}")


class PlacementEnv(gymnasium.Env[Features, np.int64]):
    """Frames enter at device 0, and a block never goes to an earlier device than the last did.

    The last step's reward is the placement's frames/s over those of the profiled machine alone. An
    action that `action_masks` rules out ends the episode with nothing.

    From a profile, the rate is the cost model's, at a bandwidth drawn log-uniformly. From a table
    it is the measured one, at one of the table's bandwidths, or an estimate where a row is missing.
    """

    def __init__(
        self,
        source: ModelProfile | SplitTable,
        *,
        devices: Sequence[Device] = (Device(), Device()),
        bandwidth_range_mbps: tuple[float, float] = (1.0, 1000.0),
        render_mode: str | None = None,
    ) -> None:
        """Nothing is rendered; `render_mode` is there because training scripts pass it."""
        if not isinstance(source, ModelProfile | SplitTable):
            raise PlacerdError(
                "the source must be a ModelProfile, or one model's table: read_table(path)[name]"
            )
        if not 0 < bandwidth_range_mbps[0] <= bandwidth_range_mbps[1] < math.inf:
            raise PlacerdError("bandwidth_range_mbps must be (lowest, highest), both above zero")
        self._table = source if isinstance(source, SplitTable) else None
        self._profile = source.profile() if isinstance(source, SplitTable) else source
        if not 1 <= len(devices) <= MAX_NODES:
            raise PlacerdError(f"there must be 1 to {MAX_NODES} devices, not {len(devices)}")
        if self._table and [device.speed for device in devices] != [1.0, 1.0]:
            raise PlacerdError("a table is for the two devices that it was measured on")
        self._devices = tuple(devices)
        self._bandwidth_range_mbps = bandwidth_range_mbps
        self._bandwidth_mbps, highest_mbps = bandwidth_range_mbps
        measured = {row.bandwidth_mbps for row in self._table.rows} if self._table else set()
        self._measured_mbps = sorted(
            m for m in measured if self._bandwidth_mbps <= m <= highest_mbps
        )
        if measured and not self._measured_mbps:
            raise PlacerdError(
                f"bandwidth_range_mbps holds none of the table's bandwidths, {sorted(measured)}"
            )
        self._placed: list[int] = []
        self._running = False
        if not self.action_masks().any():
            raise PlacerdError(f"{self._profile.name} does not fit in these devices' memory")
        self.action_space = gymnasium.spaces.Discrete(len(devices))
        self.observation_space = gymnasium.spaces.Box(0.0, 1.0, (5 + 3 * len(devices),), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Features, dict[str, Any]]:
        """`options` may fix the episode's `bandwidth_mbps`."""
        super().reset(seed=seed)
        mbps = (options or {}).get("bandwidth_mbps")
        if mbps is not None and not 0 < mbps < math.inf:
            raise PlacerdError(f"bandwidth_mbps must be above zero, not {mbps}")
        self._bandwidth_mbps = mbps or self._draw_bandwidth_mbps()
        self._placed, self._running = [], True
        return self._features(), self._info()

    def step(self, action: np.int64) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("call reset before step, and after each episode")
        if not 0 <= action < len(self._devices):
            raise gymnasium.error.InvalidAction(f"{action} is not in {self.action_space}")
        if not self.action_masks()[action]:
            self._running = False
            return self._features(), 0.0, True, False, self._info()
        self._placed.append(int(action))
        if len(self._placed) < self._profile.block_count:
            return self._features(), 0.0, False, False, self._info()
        self._running = False
        fps = self._table_fps(self._table) if self._table else self._predicted_fps()
        reward = fps * reference_ms(self._profile) / 1000
        return self._features(), reward, True, False, self._info() | {"fps": fps}

    def action_masks(self) -> NDArray[np.bool_]:
        """The devices that can take the next block and still leave room for the rest."""
        done = len(self._placed) == self._profile.block_count
        earliest = self._placed[-1] if self._placed else 0
        # A table starts with the first block at home.
        latest = 0 if self._table and not self._placed else len(self._devices) - 1
        return np.array(
            [
                not done and earliest <= device <= latest and self._leaves_room(device)
                for device in range(len(self._devices))
            ]
        )

    def _leaves_room(self, device: int) -> bool:
        free_bytes = self._devices[device].memory_bytes - self._held_bytes(device)
        next_block, *later_blocks = self._profile.blocks[len(self._placed) :]
        free_bytes -= next_block.memory_bytes
        if free_bytes < 0:
            return False
        later_devices = iter(self._devices[device + 1 :])
        for block in later_blocks:
            while block.memory_bytes > free_bytes:
                if (following := next(later_devices, None)) is None:
                    return False
                free_bytes = following.memory_bytes
            free_bytes -= block.memory_bytes
        return True

    def _span(self, device: int) -> tuple[int, int]:
        start = sum(placed < device for placed in self._placed)
        return start, start + self._placed.count(device)

    def _held_bytes(self, device: int) -> int:
        return self._profile.memory_bytes(*self._span(device))

    def _draw_bandwidth_mbps(self) -> float:
        if self._table:
            return float(self.np_random.choice(self._measured_mbps))
        lowest, highest = map(math.log, self._bandwidth_range_mbps)
        return math.exp(self.np_random.uniform(lowest, highest))

    def _predicted_fps(self) -> float:
        slowness = {str(number): 1 / device.speed for number, device in enumerate(self._devices)}
        cluster = IdealCluster(self._profile, slowness, self._bandwidth_mbps)
        used = (device for device, _ in itertools.groupby(self._placed))
        route = Route(tuple(Stage(str(device), *self._span(device)) for device in used))
        return cluster.planner.predict(Plan((route,))).capacity_fps

    def _table_fps(self, table: SplitTable) -> float:
        at_home = self._placed.count(0)
        if at_home == self._profile.block_count:
            return table.alone_fps
        split = [split for split in table.splits if split > 0][at_home - 1]
        mbps = self._bandwidth_mbps
        estimated = {each.split: each.fps for each in table.estimates(mbps)}
        measured = {row.split: row.fps for row in table.rows if row.bandwidth_mbps == mbps}
        return (estimated | measured)[split]

    def _features(self) -> Features:
        """Times are squashed into 0..1, where 0.5 is the whole model's time."""
        profile, split = self._profile, len(self._placed)
        whole_ms = reference_ms(profile)

        def squashed(time_ms: float) -> float:
            return time_ms / (time_ms + whole_ms)

        def sending(at_split: int) -> float:
            wire_bytes = profile.transfers[min(at_split, profile.block_count)]["raw"].wire_bytes
            return squashed(wire_bytes * 8 / (self._bandwidth_mbps * 1000))

        features = [
            split / profile.block_count,
            squashed(profile.time_ms(split, split + 1)),
            squashed(profile.time_ms(split, profile.block_count)),
            sending(split),
            sending(split + 1),
        ]
        for number, device in enumerate(self._devices):
            features += [
                float(self._placed[-1:] == [number]),
                squashed(profile.time_ms(*self._span(number)) / device.speed),
                self._held_bytes(number) / max(device.memory_bytes, 1),
            ]
        return np.array(features, dtype=np.float32)

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self.action_masks(), "bandwidth_mbps": self._bandwidth_mbps}


gymnasium.register(
    "placerd/Placement-v0", entry_point="placerd.simulation.placement_env:PlacementEnv"
)
