"""`placerd plan`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import json_option, named_shapes, needs_extra, print_json

if TYPE_CHECKING:
    from placerd.core.plan import Precision
    from placerd.core.profile import ModelProfile
    from placerd.simulation.ranking import Ranking

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MODEL_OPTIONS = ("transfer_precision", "peer_speed", "threads", "input_shapes")
TABLE_OPTIONS = ("name", "batch_size")


def _positive(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not 1e-3 <= value <= 1e6:
        raise click.BadParameter(f"{value:g} is not from 0.001 to 1000000")
    return value


@click.command()
@click.argument("model", type=click.Path(path_type=Path), required=False)
@click.option("--table", type=click.Path(path_type=Path), metavar="CSV", help="From ParetoPipe.")
@click.option("--name", help="The model in the table, if it has several.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    help="Of the table's times and sizes.",
)
@click.option("--bandwidth-mbps", type=float, required=True, callback=_positive)
@click.option(
    "--transfer-precision",
    type=click.Choice(["exact", "float16", "int8"]),
    default="exact",
    show_default=True,
)
@click.option(
    "--peer-speed",
    type=float,
    default=1.0,
    show_default=True,
    callback=_positive,
    help="As a multiple of this machine's.",
)
@click.option("--threads", type=click.IntRange(1, 1024), default=1, show_default=True)
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=named_shapes,
    metavar="NAME=SHAPE",
    help="As for `placerd profile`.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Draw latency against rate, as .png, .svg or .pdf.",
)
@json_option
def plan(
    model: Path | None,
    table: Path | None,
    name: str | None,
    batch_size: int,
    bandwidth_mbps: float,
    transfer_precision: "Precision",
    peer_speed: float,
    threads: int,
    input_shapes: dict[str, tuple[int, ...]],
    plot: Path | None,
    as_json: bool,
) -> None:
    """Rank the splits between two nodes, offline.

    From an ONNX model, or from a table of measurements.
    """
    from placerd.simulation.ranking import plot_front, rank_profile, rank_table
    from placerd.simulation.tables import choose_table, read_table

    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise click.UsageError(f"--plot must end in {', '.join(PLOT_SUFFIXES)}")
    if model and not table:
        _refuse(TABLE_OPTIONS, "--table")
        profile = _profile(model, input_shapes, threads)
        ranking = rank_profile(profile, bandwidth_mbps, transfer_precision, peer_speed)
    elif table and not model:
        _refuse(MODEL_OPTIONS, "a MODEL")
        ranking = rank_table(choose_table(read_table(table, batch_size), name), bandwidth_mbps)
    else:
        raise click.UsageError("give either a MODEL or --table")
    if plot:
        with needs_extra("sim"):
            plot_front(ranking, plot)
    if as_json:
        print_json(ranking)
    else:
        _print(ranking)


def _refuse(names: tuple[str, ...], needed: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} goes with {needed}")


def _profile(model: Path, shapes: dict[str, tuple[int, ...]], threads: int) -> "ModelProfile":
    import tempfile

    from placerd.pipeline.model.store import ModelStore
    from placerd.pipeline.profiling.profiler import profile_model

    with tempfile.TemporaryDirectory(prefix="placerd-") as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        return profile_model(store.open(store.add(model), shapes), threads=threads)


def _print(ranking: "Ranking") -> None:
    from placerd.support.logs import printable

    lines = [
        f"{ranking.title}, predicted. One node alone: {ranking.alone_fps:.2f} frames/s.",
        "",
        "split  frames/s  latency ms  codec",
    ]
    for each in ranking.candidates:
        row = f"{each.split:5}  {each.fps:8.2f}  {each.latency_ms:10.1f}  {each.codec:12}"
        lines.append(f"{row}  {'on the front' if each.split in ranking.front else ''}".rstrip())
    if mix := ranking.best_mix:
        lines += ["", f"With routes shared, as the daemon would: {mix.fps:.2f} frames/s"]
        lines += [f"{r.share:6.0%}  {r.label}  {r.stages[-1].codec}" for r in mix.routes]
    click.echo("\n".join(map(printable, lines)))
