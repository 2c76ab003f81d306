"""Fit the simulator's Pi 5 to measurements, and test the fit on what it has not seen."""

import itertools
import math
import random
import statistics
from typing import NamedTuple

import click
import numpy as np
from msgspec.structs import replace

from placerd.core.board import ClockRequest
from placerd.core.errors import PlacerdError
from placerd.simulation.boards import (
    DOMAIN,
    PI5,
    PI5_BY_THREADS,
    PI5_FAN,
    PI5_HEAT_SINK,
    Cooling,
)
from placerd.simulation.models import Workload, measured_workload
from placerd.simulation.simulator import fan
from placerd.simulation.simulator.node import MEMORY_PER_FILE_BYTE, build_s
from placerd.simulation.simulator.physics import FIRMWARE_STARTS_C, SimulatedBoard
from placerd.simulation.world import NodeSetup
from placerd.support.spreadsheet import read_rows

ALLOWED_LATENCY_ERROR = 0.04
ALLOWED_POWER_ERROR = 0.08
TOP_KHZ = PI5.levels_khz[-1]
# Any model will do: only its speed at one clock over that at another is used.
TYPICAL = Workload(costs=measured_workload("resnet18").costs)
# The names in the measurements of the models that the simulator also has.
SIMULATED_AS = {
    "mobilenetv2": "mobilenet_v2",
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "shufflenet-v2": "shufflenet_v2_x1_0",
}
# The sum of the PMIC's rails at idle, by kHz (Manu Nicholas Jacob, edge-breakeven-speedup).
IDLE_PMIC_W = {1_500_000: 1.72, 1_800_000: 1.78, 2_100_000: 1.84, 2_400_000: 2.00}


class Run(NamedTuple):
    model: str
    threads: int
    khz: int
    latency_ms: float
    power_w: float | None


class LongRun(NamedTuple):
    name: str
    has_fan: bool
    khz: int
    fps: float
    power_w: float
    plateau_c: float


# YOLOv8n in OpenVINO for 30 minutes, with a heat sink (Aayush Marasini, sustained-edge-vision).
THROTTLED = LongRun("no fan, 2400 MHz", False, 2_400_000, 12.31, 7.21, 84.8)
CAPPED = (
    LongRun("no fan, 1800 MHz", False, 1_800_000, 12.13, 6.36, 80.3),
    LongRun("no fan, 1500 MHz", False, 1_500_000, 10.76, 5.64, 73.4),
)
COOLED = LongRun("fan, 2400 MHz", True, 2_400_000, 14.53, 8.18, 63.4)
LONG_RUNS = (THROTTLED, *CAPPED, COOLED)
LONG_RUN_S, PLATEAU_S, THROTTLED_FROM_S = 1800, 300, 326
# Assumed: the room, and the chip's own quick rise, which is that of a Pi 4 on a heat sink × 1.5.
ROOM_C, CHIP_RISE_C, CHIP_TIME_S = 25.0, 9.0, 3.0


def at_the_supply_w(pmic_w):
    """As jfikar/RPi5-power measured on another board."""
    return 1.1451 * pmic_w + 0.5879


def read_runs(path):
    numbers = ("clock_mhz", "threads", "latency_ms", "pmic_power_w")
    runs = {}
    for row in read_rows(path, numbers=numbers, texts=("model",), optional=numbers[-1:]):
        mhz, threads, latency_ms, pmic_w = map(row.numbers.get, numbers)
        power_w = at_the_supply_w(pmic_w) if pmic_w else None
        run = Run(row.texts["model"], round(threads), round(1000 * mhz), latency_ms, power_w)
        where = f"{path}: {run.model} on {threads:g} threads at {mhz:g} MHz"
        if run.khz not in PI5.levels_khz:
            raise PlacerdError(f"{where}: a Pi 5 has no such clock")
        if min(threads, latency_ms, 1 if pmic_w is None else pmic_w) <= 0:
            raise PlacerdError(f"{where}: threads, latency and power must be above zero")
        if runs.setdefault(run[:3], run) is not run:
            raise PlacerdError(f"{where} stands twice")
    for model, threads, _ in runs:
        if (model, threads, TOP_KHZ) not in runs:
            raise PlacerdError(f"{path}: {model} on {threads} threads has no row at the top clock")
    return list(runs.values())


def top_latencies_ms(runs):
    return {run.model: run.latency_ms for run in runs if run.khz == TOP_KHZ}


def fit_line(watts_by_level):
    """Returns the watts that follow frequency × voltage², at the top level, and the rest."""
    levels_khz, watts = zip(*watts_by_level, strict=True)
    return np.polyfit([PI5.switching_ratio(khz) for khz in levels_khz], watts, 1).tolist()


def fit_board(runs):
    """A Pi 5 like that of these runs, which all have one thread count."""
    metered = [(run.khz, run.power_w) for run in runs if run.power_w]
    if len({khz for khz, _ in metered}) < 2:
        raise PlacerdError("each thread count needs two models, with power at two clocks")
    top_ms = top_latencies_ms(runs)
    clocks = np.log([TOP_KHZ / run.khz for run in runs])
    slowdowns = np.log([run.latency_ms / top_ms[run.model] for run in runs])
    idle_w, base_w = fit_line((khz, at_the_supply_w(w)) for khz, w in IDLE_PMIC_W.items())
    busy_w, steady_w = fit_line(metered)
    return replace(
        PI5,
        slots=1,
        clock_exponent=float(clocks @ slowdowns / (clocks @ clocks)),
        base_w=base_w,
        idle_w=base_w + idle_w,
        busy_w=steady_w + busy_w,
        memory_w=steady_w - base_w,
    )


def run_flat_out(kind, cooling, khz, seconds):
    """Yields a simulated board's speed, watts and °C for each second, with nothing to guard it."""
    setup = NodeSetup(name="pi5", kind=kind, cooling=cooling, has_sensor=False)
    board = SimulatedBoard(setup, 85.0, random.Random(0))
    for now_s in range(seconds):
        board.apply(now_s, ClockRequest(clocks={DOMAIN: khz}, busy=True))
        board.run(now_s, 1.0, 1.0, 0.0)
        yield board.clock_ratio ** TYPICAL.exponent_on(kind), board.power_w, board.temperature_c


def errors(kind, runs):
    """Relative errors of a simulated board that is told only each model's time at the top clock."""
    top_ms = top_latencies_ms(runs)
    latency, power = [], []
    for run in runs:
        ((speed, power_w, _),) = run_flat_out(kind, PI5_FAN, run.khz, 1)
        if run.khz != TOP_KHZ:
            latency.append(abs(top_ms[run.model] / speed / run.latency_ms - 1))
        if run.power_w:
            power.append(abs(power_w / run.power_w - 1))
    return latency, power


def left_out_errors(runs):
    """For each model, the errors of a board that was fitted to the other models."""
    return {
        model: errors(
            fit_board([run for run in runs if run.model != model]),
            [run for run in runs if run.model == model],
        )
        for model in sorted({run.model for run in runs})
    }


def summary(ratios):
    return f"{statistics.fmean(ratios):.1%} (worst {max(ratios):.1%})" if ratios else "unmeasured"


def is_close(label, latency, power):
    click.echo(f"  {label}: latency {summary(latency)}, power {summary(power)}")
    return (
        statistics.fmean(latency) <= ALLOWED_LATENCY_ERROR
        and statistics.fmean(power) <= ALLOWED_POWER_ERROR
    )


def report_clocks(path):
    """Returns whether the errors are within bounds for every thread count."""
    all_runs, verdicts = read_runs(path), []
    for threads in sorted({run.threads for run in all_runs}):
        runs = [run for run in all_runs if run.threads == threads]
        kind, by_model = fit_board(runs), left_out_errors(runs)
        figures = ("clock_exponent", "base_w", "idle_w", "busy_w", "memory_w")
        fitted = ", ".join(f"{name}={getattr(kind, name):.2f}" for name in figures)
        click.echo(f"Pi 5, threads={threads}: {fitted}, {speed_of(runs)}")
        for model, (latency, power) in by_model.items():
            click.echo(f"  without {model}: latency {summary(latency)}, power {summary(power)}")
        pooled = (list(itertools.chain(*each)) for each in zip(*by_model.values(), strict=True))
        verdicts.append(is_close("every model left out in turn", *pooled))
        if committed := PI5_BY_THREADS.get(threads):
            verdicts.append(is_close("the committed figures", *errors(committed, runs)))
    return all(verdicts)


def speed_of(runs):
    speeds = [
        measured_workload(SIMULATED_AS[model]).alone_ms(replace(PI5, speed=1.0)) / latency_ms
        for model, latency_ms in top_latencies_ms(runs).items()
        if model in SIMULATED_AS
    ]
    return f"speed={statistics.median(speeds):.2f}" if speeds else "no model to take a speed from"


def report_builds(path):
    """A worker has read its model before it builds a stage, so the warm times apply."""
    columns = ("file_bytes", "build_warm_ms")
    rows = [[row.numbers[name] for name in columns] for row in read_rows(path, numbers=columns)]
    if len(rows) < 2 or np.min(rows) <= 0:
        raise PlacerdError(f"{path} needs two rows or more, with sizes and times above zero")
    file_bytes, built_ms = np.array(rows).T

    def misfit(line):
        return np.sum(np.log((line[0] + line[1] * file_bytes / 1e6) / built_ms) ** 2)

    lines = itertools.product(np.arange(1, 100), np.arange(0.1, 20, 0.1))
    fixed_ms, ms_per_mb = min(lines, key=misfit)
    ratios = 1000 * build_s(PI5, MEMORY_PER_FILE_BYTE * file_bytes) / built_ms
    click.echo(
        f"A session takes {fixed_ms} ms and {ms_per_mb:.1f} ms per MB of file;"
        f" the simulator takes {ratios.min():.2f} to {ratios.max():.2f} times the measured time"
    )


def fit_heat_sink():
    """From the long runs' own watts and temperatures. The runs' frames/s are not used."""
    c_per_w = statistics.fmean((run.plateau_c - ROOM_C) / run.power_w for run in CAPPED)
    work_w = PI5.busy_w - PI5.rest_w
    chip_c = CHIP_RISE_C * (COOLED.power_w - PI5.rest_w) / work_w
    idle_c, unthrottled_c = ROOM_C + c_per_w * PI5.rest_w, ROOM_C + c_per_w * COOLED.power_w
    left_ratio = (unthrottled_c - FIRMWARE_STARTS_C) / (unthrottled_c - chip_c - idle_c)
    case_rise_c = c_per_w * work_w - CHIP_RISE_C
    room_c = idle_c - case_rise_c * PI5.rest_w / work_w
    conductance = (unthrottled_c - chip_c - room_c) / (COOLED.plateau_c - chip_c - room_c)
    fan_gain = (conductance - 1) / fan.DUTY_RATIOS[fan.next_step(0, COOLED.plateau_c)]
    case_time_s = -THROTTLED_FROM_S / math.log(left_ratio)
    figures = (idle_c, CHIP_RISE_C, CHIP_TIME_S, case_rise_c, case_time_s, fan_gain)
    return Cooling(*(round(figure, 1) for figure in figures))


def simulate(run):
    """The same run on a simulated board. The model's speed is taken from the run with a fan."""
    cooling = PI5_FAN if run.has_fan else PI5_HEAT_SINK
    speeds, watts, temperatures_c = np.array([*run_flat_out(PI5, cooling, run.khz, LONG_RUN_S)]).T
    plateau_c = temperatures_c[-PLATEAU_S:].mean()
    return run._replace(fps=COOLED.fps * speeds.mean(), power_w=watts.mean(), plateau_c=plateau_c)


def ranking(runs, field):
    return [run.name for run in sorted(runs, key=lambda run: getattr(run, field))]


def report_long_runs():
    """Returns whether the simulator puts the runs in the right order."""
    click.echo(f"Pi 5 with a fan: {fit_heat_sink()}\nYOLOv8n for 30 minutes, simulated (measured):")
    simulated = [simulate(run) for run in LONG_RUNS]
    for ours, real in zip(simulated, LONG_RUNS, strict=True):
        click.echo(
            f"  {real.name}: {ours.fps:.2f} frames/s ({real.fps}, {ours.fps / real.fps - 1:+.1%}),"
            f" {ours.power_w:.2f} W ({real.power_w}, {ours.power_w / real.power_w - 1:+.1%}),"
            f" {ours.plateau_c:.1f} °C ({real.plateau_c}, {ours.plateau_c - real.plateau_c:+.1f})"
        )
    in_order = all(ranking(simulated, f) == ranking(LONG_RUNS, f) for f in ("fps", "plateau_c"))
    click.echo(f"  The order of frames/s and of temperature is {'right' if in_order else 'WRONG'}.")
    return in_order
