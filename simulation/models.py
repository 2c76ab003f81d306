"""The models that simulated clusters run: what they really cost, and what a profiler would say."""

import csv
import functools
import hashlib
import math
from importlib import resources

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from placerd.core.plan import Codec
from placerd.core.profile import Block, CodecCost, ModelProfile
from placerd.simulation.boards import PI4_CLOCK_EXPONENT, BoardKind

# By codec: the share of the float32 bytes left before compression, and a Pi 4's milliseconds per
# MB of float32 to encode and to decode, scaled from a PC's by benchmarks/fit_models.py.
_CODECS: dict[Codec, tuple[float, float, float]] = {
    "raw": (1.0, 1.5, 1.0),
    "zstd": (1.0, 14.5, 7.5),
    "float16": (0.5, 7.5, 4.7),
    "float16_zstd": (0.5, 12.5, 7.7),
    "int8": (0.25, 4.8, 1.4),
    "int8_zstd": (0.25, 6.0, 2.7),
}
_HEADER_BYTES = 96


class Workload(Struct, frozen=True, kw_only=True):
    """The truth about a model, of which a policy sees only `profile_on`."""

    costs: ModelProfile
    """On a Pi 4 at its top clock."""
    clock_exponent: float = PI4_CLOCK_EXPONENT
    """On a Pi 4, speed goes with the clock to this power. It is less for a model that waits."""
    stage_overhead_ratio: float = 0.01
    """Each stage of a cut model costs this share of the whole on top, in lost fusion and copies."""
    slot_exponent: float = 0.2
    """Assumed: n frames at once give n to this power times the rate of one at a time."""

    def alone_ms(self, kind: BoardKind) -> float:
        """A lone frame through the whole model, on one board at its top clock."""
        return self.costs.time_ms(0, self.costs.block_count) / kind.speed

    def capacity_fps(self, kind: BoardKind) -> float:
        """The same board's rate with every slot busy."""
        return 1000 * self.slot_gain_on(kind) / self.alone_ms(kind)

    def slot_gain_on(self, kind: BoardKind) -> float:
        return float(kind.slots**self.slot_exponent)

    def exponent_on(self, kind: BoardKind) -> float:
        """A model that follows the clock less than most does so on every board."""
        return min(1.0, self.clock_exponent * kind.clock_exponent / PI4_CLOCK_EXPONENT)

    def profile_on(self, head: BoardKind, rng: np.random.Generator) -> ModelProfile:
        """A profiler gets the whole model's time nearly right, and its blocks' shares less so."""
        true_ms = np.array([block.time_ms for block in self.costs.blocks]) / head.speed
        times_ms = true_ms * rng.lognormal(0, 0.12, len(true_ms))
        times_ms *= true_ms.sum() / times_ms.sum() * rng.lognormal(0, 0.04)
        blocks = zip(self.costs.blocks, times_ms.tolist(), strict=True)
        return replace(
            self.costs,
            blocks=tuple(replace(block, time_ms=time_ms) for block, time_ms in blocks),
            transfers=tuple(
                _as_sampled(costs, head.cpu_speed, rng.lognormal(0, 0.08))
                for costs in self.costs.transfers
            ),
        )


def _as_sampled(
    costs: dict[Codec, CodecCost], cpu_speed: float, compression_error: float
) -> dict[Codec, CodecCost]:
    """The frames that were profiled do not compress quite like the frames to come."""
    return {
        codec: CodecCost(
            wire_bytes=round(cost.wire_bytes * (compression_error if "zstd" in codec else 1)),
            encode_ms=cost.encode_ms / cpu_speed,
            decode_ms=cost.decode_ms / cpu_speed,
        )
        for codec, cost in costs.items()
    }


def transfer_costs(float32_bytes: int, compression: float) -> dict[Codec, CodecCost]:
    """Sending tensors that zstd makes `compression` times smaller."""
    megabytes = float32_bytes / 1e6
    costs = {}
    for codec, (size_ratio, encode_ms, decode_ms) in _CODECS.items():
        packed_bytes = float32_bytes * size_ratio / (compression if "zstd" in codec else 1)
        costs[codec] = CodecCost(
            wire_bytes=_HEADER_BYTES + round(packed_bytes),
            encode_ms=0.05 + megabytes * encode_ms,
            decode_ms=0.05 + megabytes * decode_ms,
        )
    return costs


def picture_costs(file_bytes: int) -> dict[Codec, CodecCost]:
    """Sending a JPEG file, which no codec makes smaller."""
    return dict.fromkeys(_CODECS, transfer_costs(file_bytes, 1.0)["raw"])


def make_profile(
    name: str, blocks: list[Block], transfers: list[dict[Codec, CodecCost]]
) -> ModelProfile:
    model_id = hashlib.sha256(repr((name, blocks)).encode()).hexdigest()
    return ModelProfile(
        model_id=model_id, name=name, blocks=tuple(blocks), transfers=tuple(transfers)
    )


@functools.cache
def measured_workload(name: str) -> Workload:
    """One of the real models in models.csv, which benchmarks/fit_models.py writes."""
    table = resources.files("placerd.simulation").joinpath("models.csv").read_text("utf-8")
    rows = [row for row in csv.DictReader(table.splitlines()) if row["model"] == name]
    blocks = [
        Block(
            time_ms=float(row["time_ms"]),
            output_bytes=int(row["raw"]),
            memory_bytes=int(row["memory_bytes"]),
        )
        for row in rows[1:]
    ]
    transfers = [
        {
            codec: replace(cost, wire_bytes=int(row[codec]))
            for codec, cost in transfer_costs(int(row["raw"]), 1.0).items()
        }
        for row in rows
    ]
    return Workload(costs=make_profile(name, blocks, transfers))


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def generate_workload(rng: np.random.Generator) -> Workload:
    """A made-up vision model, from 12 ms to 1 s a frame on a Pi 4."""
    block_count = 1 if rng.random() < 0.03 else round(log_uniform(rng, 4, 48))
    input_bytes = 12 * round(log_uniform(rng, 128, 416)) ** 2
    sizes = _activation_bytes(rng, input_bytes, block_count)
    times_ms = rng.dirichlet(np.full(block_count, rng.uniform(0.7, 6))) * log_uniform(rng, 12, 1000)
    weights = np.geomspace(1, log_uniform(rng, 1, 60), block_count)
    weights *= log_uniform(rng, 5e6, 2e8) / weights.sum()
    blocks = [
        Block(time_ms=time_ms, output_bytes=size, memory_bytes=round(weight) + 2 * size)
        for time_ms, size, weight in zip(times_ms.tolist(), sizes, weights.tolist(), strict=True)
    ]
    if rng.random() < 0.25:
        inputs = picture_costs(round(log_uniform(rng, 2e4, 3e5)))
    else:
        inputs = transfer_costs(input_bytes, rng.uniform(1.05, 2.8))
    # What comes out of a ReLU is half zeros; other activations hardly compress.
    compression = rng.uniform(1.5, 2.3) if rng.random() < 0.6 else 1.08
    transfers = [transfer_costs(size, compression ** rng.uniform(0.7, 1.3)) for size in sizes]
    return Workload(
        costs=make_profile("generated", blocks, [inputs, *transfers]),
        clock_exponent=rng.uniform(0.58, 1.0),
        stage_overhead_ratio=rng.uniform(0, 0.03),
        slot_exponent=rng.uniform(0.03, 0.37),
    )


def _activation_bytes(rng: np.random.Generator, input_bytes: int, block_count: int) -> list[int]:
    """Large after the first block, halving a few times, and a small result."""
    halvings = np.floor(np.linspace(0, rng.integers(0, 7), block_count))
    sizes = input_bytes * log_uniform(rng, 0.5, 5) / 2**halvings
    sizes *= np.where(rng.random(block_count) < 0.2, 3.0, 1.0)
    sizes[-1] = 4000 if rng.random() < 0.85 else log_uniform(rng, 2e4, 1e6)
    return [round(size) for size in sizes.tolist()]
