"""ParetoPipe's tables: a model cut across two machines and measured at every split."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.core.profile import Block, ModelProfile
from placerd.simulation.models import transfer_costs
from placerd.support.spreadsheet import Row, read_rows

BATCH_SIZE = 8
"""ParetoPipe's times and sizes are for this many frames."""

_COLUMNS = {
    "bandwidth_mbps": "bandwidth_mbps",
    "split": "split_index",
    "fps": "system_inference_throughput_imgs_per_s",
    "head_s": "part1_inference_time_s",
    "peer_s": "part2_inference_time_s",
    "network_s": "network_time_s",
    "wire_bytes": "intermediate_data_size_bytes",
}
# A table does not have these, so its profile gets those of a typical ImageNet classifier.
ASSUMED_INPUT_BYTES = 3 * 224 * 224 * 4
ASSUMED_RESULT_BYTES = 1000 * 4
ASSUMED_COMPRESSION = 1.8


class Measurement(Struct, frozen=True, kw_only=True):
    """One row. Times and bytes are for a batch."""

    bandwidth_mbps: float
    split: int
    fps: float
    head_s: float
    peer_s: float
    network_s: float
    wire_bytes: float


class SplitEstimate(Struct, frozen=True, kw_only=True):
    split: int
    fps: float
    latency_ms: float
    codec: str = "raw"


class SplitTable:
    """The rows of one model, and what they imply for a bandwidth that they lack."""

    def __init__(
        self, name: str, rows: Sequence[Measurement], batch_size: int = BATCH_SIZE
    ) -> None:
        self.name = name
        self.rows = tuple(rows)
        self._batch_size = batch_size
        self.splits = sorted({row.split for row in rows})
        self._head_s = self._medians("head_s")
        self._peer_s = self._medians("peer_s")
        self._wire_bytes = self._medians("wire_bytes")

    @property
    def alone_fps(self) -> float:
        """The head by itself, taking the peer's part of the last split to be as fast at home."""
        last = self.splits[-1]
        return self._batch_size / (self._head_s[last] + self._peer_s[last])

    def estimates(self, bandwidth_mbps: float) -> list[SplitEstimate]:
        """Each split, fastest first. The latency is that of a batch."""
        weights = [_nearness(row.bandwidth_mbps, bandwidth_mbps) for row in self.rows]
        serial_ratio = self._serial_ratio(weights)
        s_per_byte = _line_s_per_byte(bandwidth_mbps) + self._overhead_s_per_byte(weights)
        estimates = []
        for split in self.splits:
            head_s, peer_s = self._head_s[split], self._peer_s[split]
            network_s = self._wire_bytes[split] * s_per_byte
            shorter_s, longer_s = sorted((max(head_s, peer_s), network_s))
            estimates.append(
                SplitEstimate(
                    split=split,
                    fps=self._batch_size / (longer_s + serial_ratio * shorter_s),
                    latency_ms=1000 * (head_s + network_s + peer_s),
                )
            )
        return sorted(estimates, key=lambda estimate: -estimate.fps)

    def profile(self) -> ModelProfile:
        """For one frame on the head, with a block before each split and one after the last."""
        cuts = [split for split in self.splits if split > 0]
        ends_s = [self._head_s[split] for split in cuts] + [self._batch_size / self.alone_fps]
        sizes = [round(self._wire_bytes[split] / self._batch_size) for split in cuts]
        blocks, elapsed_s = [], 0.0
        for end_s, size in zip(ends_s, [*sizes, ASSUMED_RESULT_BYTES], strict=True):
            # Noise can make a longer first part seem quicker than a shorter one.
            block_s = max(end_s - elapsed_s, 1e-6)
            elapsed_s += block_s
            time_ms = 1000 * block_s / self._batch_size
            blocks.append(Block(time_ms=time_ms, output_bytes=size, memory_bytes=size))
        crossing = (ASSUMED_INPUT_BYTES, *(block.output_bytes for block in blocks))
        return ModelProfile(
            model_id=f"table:{self.name}",
            name=self.name,
            blocks=tuple(blocks),
            transfers=tuple(transfer_costs(size, ASSUMED_COMPRESSION) for size in crossing),
        )

    def _medians(self, field: str) -> dict[int, float]:
        return {
            split: statistics.median(getattr(row, field) for row in self.rows if row.split == split)
            for split in self.splits
        }

    def _overhead_s_per_byte(self, weights: Sequence[float]) -> float:
        """What sending takes beyond the line rate, such as serialising."""
        extra_s = wire_bytes = 0.0
        for row, weight in zip(self.rows, weights, strict=True):
            line_s = row.wire_bytes * _line_s_per_byte(row.bandwidth_mbps)
            extra_s += weight * (row.network_s - line_s)
            wire_bytes += weight * row.wire_bytes
        return max(0.0, extra_s / wire_bytes) if wire_bytes else 0.0

    def _serial_ratio(self, weights: Sequence[float]) -> float:
        """Least squares, in relative terms, for `period = longer + serial × shorter`."""
        covariance = variance = 0.0
        for row, weight in zip(self.rows, weights, strict=True):
            period_s = self._batch_size / row.fps
            shorter_s, longer_s = sorted((max(row.head_s, row.peer_s), row.network_s))
            covariance += weight * shorter_s * (period_s - longer_s) / period_s**2
            variance += weight * (shorter_s / period_s) ** 2
        return min(max(covariance / variance, 0.0), 1.0) if variance else 1.0


def read_table(path: Path | str, batch_size: int = BATCH_SIZE) -> dict[str, SplitTable]:
    """Each model's rows, by its name. Names that differ only in case are one model."""
    path = Path(path)
    names: dict[str, str] = {}
    by_model = defaultdict(list)
    for row in read_rows(path, numbers=_COLUMNS.values(), texts=("model_name",)):
        name = row.texts["model_name"]
        by_model[names.setdefault(name.casefold(), name)].append(_measurement(path, row))
    return {name: SplitTable(name, rows, batch_size) for name, rows in by_model.items()}


def choose_table(tables: dict[str, SplitTable], name: str | None) -> SplitTable:
    """The model of that name, or the only one."""
    matches = [t for t in tables.values() if name is None or t.name.casefold() == name.casefold()]
    if len(matches) != 1:
        problem = "name one of the table's models" if name is None else f"no model {name!r}"
        raise PlacerdError(f"{problem}; the table has {', '.join(tables)}")
    return matches[0]


def _measurement(path: Path, row: Row) -> Measurement:
    values = {field: row.numbers[column] for field, column in _COLUMNS.items()}
    where = f"{path}, line {row.line}"
    for field, value in values.items():
        if value < 0 or (value == 0 and field in ("bandwidth_mbps", "fps")):
            raise PlacerdError(f"{where}: {_COLUMNS[field]} cannot be {value:g}")
    if values["head_s"] + values["peer_s"] == 0:
        raise PlacerdError(f"{where}: neither part takes any time")
    split = values.pop("split")
    if split != int(split):
        raise PlacerdError(f"{where}: split_index must be a whole number, not {split:g}")
    return Measurement(split=int(split), **values)


def _line_s_per_byte(bandwidth_mbps: float) -> float:
    return 8 / (bandwidth_mbps * 1e6)


def _nearness(measured_mbps: float, wanted_mbps: float) -> float:
    """Every row counts, but those from a similar link count far more."""
    return (1 + abs(math.log(measured_mbps / wanted_mbps))) ** -4
