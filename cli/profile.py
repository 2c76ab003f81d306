"""`placerd profile`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import json_option, named_shapes, print_json

if TYPE_CHECKING:
    from placerd.core.plan import Codec
    from placerd.core.profile import ModelProfile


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
@click.option("--threads", type=click.IntRange(1, 1024), default=1, show_default=True)
@click.option(
    "--provider",
    "providers",
    multiple=True,
    default=["CPUExecutionProvider"],
    show_default=True,
    help="An ONNX Runtime provider; repeat it in order of preference.",
)
@json_option
def profile(
    model: Path,
    input_shapes: dict[str, tuple[int, ...]],
    threads: int,
    providers: tuple[str, ...],
    as_json: bool,
) -> None:
    """Cut an ONNX model into blocks, and time them on this machine."""
    import tempfile

    from placerd.pipeline.model.store import ModelStore
    from placerd.pipeline.profiling.profiler import profile_model
    from placerd.support.logs import printable

    with tempfile.TemporaryDirectory(prefix="placerd-") as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        graph = store.open(store.add(model), input_shapes)
        measured = profile_model(graph, threads=threads, providers=providers)
    if as_json:
        print_json(measured)
        return
    lines = [f"{measured.name}: {measured.time_ms(0, graph.block_count):.2f} ms a frame"]
    lines += [f"  takes {spec}" for spec in graph.inputs]
    lines += [f"  gives {spec}" for spec in graph.outputs]
    lines += ["", *_table(measured), *(["", measured.note] if measured.note else [])]
    click.echo("\n".join(map(printable, lines)))


def _table(measured: "ModelProfile") -> list[str]:
    codecs: tuple[Codec, ...] = ("raw", "zstd", "float16_zstd", "int8_zstd")
    rows = [["split", "ms before", "MB before", *(f"kB {codec}" for codec in codecs)]]
    for split, costs in enumerate(measured.transfers):
        time_ms, memory_mb = measured.time_ms(0, split), measured.memory_bytes(0, split) / 1e6
        sent = split < measured.block_count
        sizes = [f"{costs[codec].wire_bytes / 1e3:.1f}" if sent else "-" for codec in codecs]
        rows.append([str(split), f"{time_ms:.2f}", f"{memory_mb:.1f}", *sizes])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
