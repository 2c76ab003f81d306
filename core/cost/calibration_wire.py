"""What measurements have taught the cost model about links, and about what crosses them."""

import math
from typing import get_args

import numpy as np

from placerd.core.cost.estimators import Floats, WeightedMean
from placerd.core.objectives import reference_ms
from placerd.core.observation import HopSample, Link
from placerd.core.plan import Codec
from placerd.core.profile import ModelProfile

CODECS: tuple[Codec, ...] = get_args(Codec)

# A bandwidth this many times off its estimate is a new state of the link, not noise.
LINK_JUMP = math.log(2.0)
LINK_SPREAD_MEMORY_S = 20.0
SLOWEST_LINK_BYTES_PER_S = 100.0
FASTEST_LINK_BYTES_PER_S = 1e12
# Nothing times TLS and TCP, so their CPU time at each end is taken to be this share of what zstd
# needs for as many bytes. That scales with the board, and the learned overlap takes up the rest.
NETWORK_OVER_ZSTD = 0.4
# Two stages took up to 3% longer than the whole model, since nothing is fused across a cut.
CUT_OVERHEAD_RATIO = 0.015


class LinkEstimate:
    """A smoothed bandwidth that still follows a collapse at once."""

    def __init__(self, link: Link) -> None:
        self._log_rate = log_rate(link)
        self._variance = WeightedMean(0.01, prior_weight=2.0, memory=LINK_SPREAD_MEMORY_S)
        self.round_trip_s = link.round_trip_ms / 1000

    def add(self, link: Link, elapsed_s: float, memory_s: float) -> None:
        error = log_rate(link) - self._log_rate
        gain = 1 - math.exp(-elapsed_s / memory_s)
        self._variance.add(min(error**2, LINK_JUMP**2), elapsed_s)
        self._log_rate += error if error < -LINK_JUMP else gain * error
        self.round_trip_s += gain * (link.round_trip_ms / 1000 - self.round_trip_s)

    @property
    def spread(self) -> float:
        """How far the log of the rate has lately been from the estimate."""
        return math.sqrt(self._variance.value)

    def bytes_per_s(self, caution: float = 0.0) -> float:
        return math.exp(self._log_rate - caution * self.spread)


def log_rate(link: Link) -> float:
    return math.log(
        min(max(SLOWEST_LINK_BYTES_PER_S, link.bandwidth_bytes_per_s), FASTEST_LINK_BYTES_PER_S)
    )


class Transfers:
    """Wire sizes and codec times, by split and codec. Times are the head's at its top clock."""

    def __init__(self, profile: ModelProfile) -> None:
        costs = [
            [by_codec.get(codec, by_codec["raw"]) for codec in CODECS]
            for by_codec in profile.transfers
        ]
        table = np.array(
            [[(cost.wire_bytes, cost.encode_ms, cost.decode_ms) for cost in row] for row in costs],
            dtype=np.float64,
        )
        self.wire_bytes = table[..., 0].copy()
        self.encode_s = table[..., 1] * profile.clock_ratio / 1000
        self.decode_s = table[..., 2] * profile.clock_ratio / 1000
        raw, zstd = CODECS.index("raw"), CODECS.index("zstd")
        zstd_s_per_byte = self.encode_s[:, zstd].sum() / max(self.wire_bytes[:, raw].sum(), 1.0)
        self.network_s_per_byte = NETWORK_OVER_ZSTD * float(zstd_s_per_byte)
        self._cut_s = np.zeros((len(costs), 1))
        self._cut_s[1:-1] = CUT_OVERHEAD_RATIO / 2 * reference_ms(profile) / 1000
        self._sizes: dict[tuple[int, int], WeightedMean] = {}

    def cpu_s(self) -> tuple[Floats, Floats]:
        """All that a hop asks of its sender's CPU, and of its receiver's."""
        each_end_s = self.wire_bytes * self.network_s_per_byte + self._cut_s
        return self.encode_s + each_end_s, self.decode_s + each_end_s

    def learn_size(self, hop: HopSample) -> None:
        key = (hop.split, CODECS.index(hop.codec))
        if key not in self._sizes:
            self._sizes[key] = WeightedMean(self.wire_bytes[key], prior_weight=0.2, memory=30.0)
        self._sizes[key].add(hop.wire_bytes / hop.frames, hop.frames)
        self.wire_bytes[key] = self._sizes[key].value
