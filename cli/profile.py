"""`placerd profile`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import json_option, named_shapes, print_json

if TYPE_CHECKING:
    from placerd.core.plan import Codec
    from placerd.core.profile import ModelProfile
    from placerd.pipeline.model.graph import ModelGraph
    from placerd.pipeline.protocol.engine_setup import ComputePrecision, EngineSetup, Race


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=named_shapes,
    metavar="NAME=SHAPE",
    help="For an input whose size the model leaves open, as in input=1,3,224,224.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    default=1,
    show_default=True,
    help="For timing the blocks.",
)
@click.option(
    "--provider",
    "providers",
    multiple=True,
    default=["CPUExecutionProvider"],
    show_default=True,
    help="An ONNX Runtime provider; repeat it in order of preference.",
)
@click.option(
    "--compute-precision",
    type=click.Choice(["exact", "float16"]),
    default="exact",
    show_default=True,
    help="float16 also races half precision.",
)
@click.option("--race/--no-race", default=True, help="Race the engines and slots.  [default: race]")
@json_option
def profile(
    model: Path,
    input_shapes: dict[str, tuple[int, ...]],
    threads: int,
    providers: tuple[str, ...],
    compute_precision: "ComputePrecision",
    race: bool,
    as_json: bool,
) -> None:
    """Cut an ONNX model into blocks, time them, and race the engines on this machine."""
    import tempfile

    import msgspec

    from placerd.pipeline.model.store import ModelStore
    from placerd.pipeline.profiling.profiler import profile_model
    from placerd.pipeline.profiling.race import winner
    from placerd.support.logs import printable

    with tempfile.TemporaryDirectory(prefix="placerd-") as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        graph = store.open(store.add(model), input_shapes)
        measured = profile_model(graph, threads=threads, providers=providers)
        raced = _race(graph, providers, compute_precision) if race else None
    chosen = raced and winner(raced, None).setup
    if as_json:
        engines = {"engines": raced.entries if raced else [], "chosen_engine": chosen}
        print_json(msgspec.structs.asdict(measured) | engines)
        return
    lines = [f"{measured.name}: {measured.time_ms(0, graph.block_count):.2f} ms a frame"]
    lines += [f"  takes {spec}" for spec in graph.inputs]
    lines += [f"  gives {spec}" for spec in graph.outputs]
    lines += ["", *_table(measured), *(["", measured.note] if measured.note else [])]
    lines += ["", *_race_table(raced, chosen)] if raced and chosen else []
    click.echo("\n".join(map(printable, lines)))


def _race(
    graph: "ModelGraph", providers: tuple[str, ...], precision: "ComputePrecision"
) -> "Race | None":
    """The race that a node would hold at default settings."""
    from placerd.pipeline.engines.providers import CPU_ONLY
    from placerd.pipeline.engines.setups import contenders, usual_setup
    from placerd.pipeline.profiling.trials import NoOutcomeError, race_apart
    from placerd.pipeline.protocol.engine_setup import EngineSettings

    if providers != CPU_ONLY:
        return None
    settings = EngineSettings(compute_precision=precision)
    usual = usual_setup(settings, graph)
    try:
        return race_apart(graph, usual, contenders(settings, graph, usual))
    except NoOutcomeError as error:
        click.echo(f"The engines were not raced: {error}.", err=True)
        return None


def _table(measured: "ModelProfile") -> list[str]:
    codecs: tuple[Codec, ...] = ("raw", "zstd", "float16_zstd", "int8_zstd")
    rows = [["split", "ms before", "MB before", *(f"kB {codec}" for codec in codecs)]]
    for split, costs in enumerate(measured.transfers):
        time_ms, memory_mb = measured.time_ms(0, split), measured.memory_bytes(0, split) / 1e6
        sent = split < measured.block_count
        sizes = [f"{costs[codec].wire_bytes / 1e3:.1f}" if sent else "-" for codec in codecs]
        rows.append([str(split), f"{time_ms:.2f}", f"{memory_mb:.1f}", *sizes])
    return _aligned(rows)


def _race_table(raced: "Race", chosen: "EngineSetup") -> list[str]:
    rows = [["engine", "precision", "slots", "threads", "lone threads", "frames/s", "lone ms", ""]]
    for entry in raced.entries:
        counts = map(str, (entry.parallel_frames, entry.threads, entry.lone_threads))
        speeds = [f"{entry.fps:.1f}", f"{entry.lone_ms:.2f}"] if entry.agrees else ["-", "-"]
        remark = "chosen" if entry.setup == chosen else "" if entry.agrees else "failed"
        rows.append([entry.engine, entry.compute_precision, *counts, *speeds, remark])
    notes = dict.fromkeys(f"Not chosen, because {e.note}." for e in raced.entries if e.note)
    if not raced.was_quiet:
        notes["The machine was busy, so these speeds were worked out from CPU time."] = None
    return [*_aligned(rows), *notes]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
