"""Strip charts made of block characters, whose width is the whole story."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich.text import Text

from placerd.demo.record import Moment, Record

EIGHTHS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True, kw_only=True)
class Strip:
    label: str
    value: Callable[[Moment], float]
    text: Callable[[Moment], str]
    low: float
    high: float
    style: Callable[[float], str]
    """The colour for a value."""
    height: int = 1

    def draw(self, columns: Sequence[Sequence[Moment]], height: int) -> list[Text]:
        """Its lines, from the top."""
        lines = [Text(no_wrap=True) for _ in range(height)]
        for moments in columns:
            value = fmean(map(self.value, moments))
            ratio = (value - self.low) / (self.high - self.low)
            # Never empty, so that time shows, and never full, so that strips do not touch.
            eighths = 1 + round(max(0.0, min(1.0, ratio)) * (8 * height - 3))
            for row, line in enumerate(reversed(lines)):
                line.append(EIGHTHS[max(0, min(8, eighths - 8 * row))], self.style(value))
        return lines


def into_columns(record: Record, width: int) -> list[list[Moment]]:
    """The moments so far, by column. A column that has none repeats the one before."""
    columns: list[list[Moment]] = []
    for moment in record.moments:
        index = min(width - 1, int(width * moment.elapsed_s / record.story.length_s))
        while len(columns) < index:
            columns.append(columns[-1] if columns else [moment])
        if len(columns) == index:
            columns.append([])
        columns[index].append(moment)
    return columns
