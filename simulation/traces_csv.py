"""A user's own bandwidth traces."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path

from placerd.core.errors import PlacerdError
from placerd.simulation.traces import Trace
from placerd.support.spreadsheet import Row, read_rows


def read_traces(path: Path) -> dict[str, Trace]:
    """Mbit/s by the name in the column `trace`, or one trace if there is no such column."""
    rows = read_rows(path, numbers=("time_s", "mbps"), texts=("trace",), optional=("trace",))
    by_name: defaultdict[str, list[Row]] = defaultdict(list)
    spellings: dict[str, str] = {}
    name = "link"
    for row in rows:
        if row.numbers["mbps"] < 0:
            raise PlacerdError(f"{path}, line {row.line}: mbps cannot be negative")
        # A name in merged cells is saved on its first row only.
        name = row.texts.get("trace", name)
        by_name[spellings.setdefault(name.casefold(), name)].append(row)
    return {name: _trace(path, by_name[name]) for name in sorted(by_name)}


def _trace(path: Path, rows: list[Row]) -> Trace:
    mbps_by_time: dict[float, float] = {}
    # Loggers do write a time twice in a row; a time that comes back later is another trace.
    for time_s, group in itertools.groupby(rows, key=lambda row: row.numbers["time_s"]):
        samples = list(group)
        mbps = statistics.fmean(row.numbers["mbps"] for row in samples)
        if mbps_by_time.setdefault(time_s, mbps) != mbps:
            raise PlacerdError(
                f"{path}, line {samples[0].line}: a second rate for time {time_s:g}; "
                "tell several traces apart with a column named trace"
            )
    times_s = sorted(mbps_by_time)
    starts_s = tuple(time_s - times_s[0] for time_s in times_s)
    values = tuple(mbps_by_time[time_s] for time_s in times_s)
    if len(values) == 1:
        return Trace.constant(values[0])
    usual_step_s = statistics.median(b - a for a, b in itertools.pairwise(starts_s))
    return Trace(starts_s, values, starts_s[-1] + usual_step_s)
