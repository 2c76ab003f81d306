"""Profile real models on a real picture, for the simulator to run.

    python benchmarks/fit_models.py --picture cat.png MODEL.onnx ... > simulation/models.csv

Times are scaled so that the model named resnet18, which must be among them, takes what it took a
Raspberry Pi in ParetoPipe's tables. Codec speeds, for simulation/models.py, go to stderr.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.profiling.profiler import ALL_CODECS, profile_model, remeasure_transfers
from placerd.pipeline.protocol.description import Preprocessing

RESNET18_ON_A_PI_MS = 199.0
# Assumed: codecs gain less from a PC's wide vectors than convolutions do.
CODEC_SLOWNESS_RATIO = 0.5


def measure(path, pixels):
    with tempfile.TemporaryDirectory() as folder:
        store = ModelStore(Path(folder), 1 << 32)
        graph = store.open(store.add(path))
        frame = preprocess({PICTURE: pixels}, graph, Preprocessing())
        return remeasure_transfers(profile_model(graph), graph, frame)


def rows(profile, slowness):
    """One for each split: the block that ends there, and the bytes that would cross it."""
    blocks = [(0, 0), *((round(slowness * b.time_ms, 2), b.memory_bytes) for b in profile.blocks)]
    for block, costs in zip(blocks, profile.transfers, strict=True):
        yield profile.name, *block, *(costs[codec].wire_bytes for codec in ALL_CODECS)


def report_codecs(profiles, slowness):
    large = [t for profile in profiles for t in profile.transfers if t["raw"].wire_bytes > 1e5]
    for codec in ALL_CODECS:
        encode, decode = (
            statistics.median(getattr(t[codec], part) / t["raw"].wire_bytes for t in large)
            for part in ("encode_ms", "decode_ms")
        )
        per_mb = 1e6 * slowness
        click.echo(f"{codec}: {encode * per_mb:.1f}, {decode * per_mb:.1f} ms per MB", err=True)


@click.command(help=__doc__)
@click.option("--picture", required=True, type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(picture, models):
    if "resnet18" not in (path.stem for path in models):
        raise click.UsageError("one of the models must be resnet18.onnx")
    pixels = np.asarray(Image.open(picture).convert("RGB"))
    profiles = {path.stem: measure(path, pixels) for path in models}
    slowness = RESNET18_ON_A_PI_MS / sum(block.time_ms for block in profiles["resnet18"].blocks)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("model", "time_ms", "memory_bytes", *ALL_CODECS))
    for profile in profiles.values():
        writer.writerows(rows(profile, slowness))
    click.echo(f"A Pi is taken to be {slowness:.2f} times as slow as one core here.", err=True)
    report_codecs(profiles.values(), CODEC_SLOWNESS_RATIO * slowness)


if __name__ == "__main__":
    main()
