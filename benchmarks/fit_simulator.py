"""Refit the simulator's boards and links to public measurements, and say how well they fit.

    python -m benchmarks.fit_simulator FOLDER

docs/internals/simulation.md says where the measurements come from and how FOLDER is laid out.
A part whose files are missing is left out. The exit status is 1 if a simulated board strays from
its measurements.
"""

import itertools
import random
import sys
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from benchmarks import fit_pi5
from placerd.core.errors import PlacerdError
from placerd.simulation.boards import COOLINGS, PI4, Cooling
from placerd.simulation.simulator.physics import SimulatedBoard
from placerd.simulation.traces import LinkKind, read_traces
from placerd.simulation.world import NodeSetup
from placerd.support.spreadsheet import read_rows

ALLOWED_RMS_C = 1.5
# stressberry idles for a quarter of its ten minutes, loads every core for half, and idles again.
LOAD_STARTS_S, LOAD_ENDS_S = 150.0, 450.0
DROPOUT_BELOW_RATIO = 0.15
# The two runs at stock clocks that had a meter at the wall.
METERED_RUNS = ("3Gia", "Au3jaA")


def fit_cooling(times_s, temperatures_c):
    """Least squares for the rises, over a grid of the two time constants."""

    def response(time_constant_s):
        since_s = np.clip(times_s - [[LOAD_STARTS_S], [LOAD_ENDS_S]], 0, None)
        loaded, released = np.exp(-since_s / time_constant_s)
        return released - loaded

    fits = []
    for chip_s, case_s in itertools.product(np.geomspace(1, 20, 20), np.geomspace(30, 600, 30)):
        terms = np.column_stack([np.ones_like(times_s), response(chip_s), response(case_s)])
        (idle_c, chip_c, case_c), (error,), *_ = np.linalg.lstsq(terms, temperatures_c)
        fits.append((error, idle_c, chip_c, chip_s, case_c, case_s))
    return Cooling(*(round(float(figure), 1) for figure in min(fits)[1:]))


def simulated_rms_c(cooling, times_s, temperatures_c):
    """Put a simulated board through the logged run."""
    setup = NodeSetup(name="fitted", kind=PI4, cooling=cooling, has_sensor=False)
    board = SimulatedBoard(setup, 85.0, random.Random(0))
    simulated_c = [board.temperature_c]
    for start_s, end_s in itertools.pairwise(times_s):
        loaded_s = max(0.0, min(end_s, LOAD_ENDS_S) - max(start_s, LOAD_STARTS_S))
        board.run(start_s, end_s - start_s, loaded_s / (end_s - start_s), 0.0)
        simulated_c.append(board.temperature_c)
    return float(np.sqrt(np.mean((simulated_c - temperatures_c) ** 2)))


def fit_link(traces):
    """A drifting mean under white jitter, from the autocovariance of the log rate."""
    samples = [np.array(trace.values) for trace in traces]
    log_medians = np.log([np.median(mbps) for mbps in samples])
    dropouts = [mbps < DROPOUT_BELOW_RATIO * np.median(mbps) for mbps in samples]
    logs = [np.log(mbps[~out]) for mbps, out in zip(samples, dropouts, strict=True)]
    logs = [log - log.mean() for log in logs]

    def covariance(lag):
        return np.concatenate([log[lag:] * log[: len(log) - lag] for log in logs]).mean()

    neighbours = max(covariance(1), 1e-6)
    kept = np.clip(covariance(10) / neighbours, 1e-3, 0.99) ** (1 / 9)
    drift_variance = min(neighbours / kept, covariance(0))
    out = np.concatenate(dropouts)
    starts = max(1, (out[1:] & ~out[:-1]).sum())
    figures = (
        np.exp(log_medians.mean()),
        log_medians.std(),
        np.sqrt(drift_variance),
        -1 / np.log(kept),
        np.sqrt(covariance(0) - drift_variance),
        60 * starts / len(out),
        max(1, out.sum() / starts),
    )
    return LinkKind(*(round(float(figure), 2) for figure in figures))


def report_coolings(folder):
    """Returns whether the committed figures stay near every log."""
    errors_c = []
    for path in sorted(folder.glob("stressberry/*.csv")):
        rows = read_rows(path, numbers=("time_s", "temp_c"))
        log = np.array([[row.numbers["time_s"], row.numbers["temp_c"]] for row in rows]).T
        fitted = fit_cooling(*log)
        errors_c.append(simulated_rms_c(COOLINGS.get(path.stem, fitted), *log))
        click.echo(f"{path.stem}: {fitted}; the simulator is {errors_c[-1]:.2f} °C RMS off")
    if not errors_c:
        raise PlacerdError(f"there are no logs in {folder / 'stressberry'}")
    click.echo(f"Worst heating curve: {max(errors_c):.2f} °C RMS; {ALLOWED_RMS_C} is allowed.")
    return max(errors_c) <= ALLOWED_RMS_C


def report_links(folder):
    for path in sorted(folder.glob("*/traces.csv")):
        by_place = defaultdict(list)
        for name, trace in read_traces(path).items():
            by_place[name.split("_")[0]].append(trace)
        for place, traces in by_place.items():
            click.echo(f"{place}: {fit_link(traces)}")


def report_power(folder):
    """The meters average over minutes, so their extremes stand for idle and for full load."""

    def read(name, column):
        path = folder / "sbc-bench" / name
        rows = read_rows(path, numbers=(column,), texts=("run", "board"), optional=(column,))
        return [row for row in rows if row.numbers.get(column)]

    steps, readings = read("voltage_per_step.csv", "vcore_v"), read("health_logs.csv", "meter_mw")
    for run in METERED_RUNS:
        levels = [row for row in reversed(steps) if row.texts["run"] == run]
        watts = [row.numbers["meter_mw"] / 1000 for row in readings if row.texts["run"] == run]
        volts = [round(row.numbers["vcore_v"], 3) for row in levels]
        click.echo(f"{levels[0].texts['board']}: {min(watts)} to {max(watts)} W; volts {volts}")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder):
    clocks, builds = folder / "pi5-clock-threads.csv", folder / "pi5-session-build.csv"
    verdicts = []
    try:
        if (folder / "stressberry").is_dir():
            verdicts.append(report_coolings(folder))
        if clocks.exists():
            verdicts.append(fit_pi5.report_clocks(clocks))
        if not verdicts:
            raise PlacerdError(f"{folder} holds neither stressberry/ nor {clocks.name}")
        if builds.exists():
            fit_pi5.report_builds(builds)
        verdicts.append(fit_pi5.report_long_runs())
        report_links(folder)
        if (folder / "sbc-bench").is_dir():
            report_power(folder)
    except PlacerdError as error:
        raise click.ClickException(str(error)) from error
    click.echo("The simulator fits." if all(verdicts) else "The simulator does NOT fit.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
