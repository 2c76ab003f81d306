"""How good a split `placerd plan` picks for one link from a table's rows for another.

    python -m benchmarks.split_tables TABLE.csv

Each model is calibrated on its rows at the table's highest bandwidth alone. For every other
bandwidth, the chosen split's measured rate is compared with the best measured one.
"""

import statistics
from collections import defaultdict
from pathlib import Path

import click

from placerd.simulation.tables import SplitTable, read_table

FAST_ABOVE_MBPS = 100


def shares_of_best(table: SplitTable, known_mbps: float, mbps: float) -> tuple[float, float]:
    """Of the best measured split, and of the best among those that the known rows have too."""
    known = SplitTable(table.name, [row for row in table.rows if row.bandwidth_mbps == known_mbps])
    measured = {row.split: row.fps for row in table.rows if row.bandwidth_mbps == mbps}
    # A split that nobody measured at this bandwidth cannot be judged.
    rates = [measured[each.split] for each in known.estimates(mbps) if each.split in measured]
    return rates[0] / max(measured.values()), rates[0] / max(rates)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
def main(path: Path) -> None:
    tables = read_table(path).values()
    known_mbps = max(row.bandwidth_mbps for table in tables for row in table.rows)
    shares = defaultdict(list)
    click.echo(f"From the {known_mbps:g} Mbit/s rows    of all splits  of the splits in those rows")
    for table in tables:
        bandwidths = sorted({row.bandwidth_mbps for row in table.rows})
        for mbps in bandwidths[:-1] if bandwidths[-1] == known_mbps else ():
            pair = shares_of_best(table, known_mbps, mbps)
            shares["fast" if mbps > FAST_ABOVE_MBPS else "slow"].append(pair)
            _print_row(f"{table.name} at {mbps:g}", *pair)
    for kind, pairs in shares.items():
        means = map(statistics.mean, zip(*pairs, strict=True))
        _print_row(f"mean of {len(pairs)} {kind} links", *means)


def _print_row(label: str, of_all: float, of_known: float) -> None:
    click.echo(f"{label:28}{of_all:13.1%}{of_known:29.1%}")


if __name__ == "__main__":
    main()
