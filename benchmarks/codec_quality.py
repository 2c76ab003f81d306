"""What each codec saves and costs on pretrained ResNet-18, at every split.

The frames are seeded random crops of scikit-image's sample photographs, or of --images. Agreement
is with the whole model in float32. Times are CPU time, as a share of one whole inference.
"""

import argparse
import collections
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from placerd.core.plan import CODECS_BY_PRECISION
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol import codecs
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.folder import is_picture_file
from tests.support import resnet

SAMPLES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"),
    *("camera.png", "coins.png", "brick.png", "grass.png", "clock_motion.png"),
)


def crops(paths, count):
    rng = np.random.default_rng(0)
    for index in range(count):
        with Image.open(paths[index % len(paths)]) as picture:
            size = np.array(picture.size) * rng.uniform(0.5, 1)
            corner = (picture.size - size) * rng.random(2)
            yield np.asarray(picture.convert("RGB").crop((*corner, *(corner + size))))


def timed(function, *arguments):
    started_s = time.thread_time()
    return function(*arguments), time.thread_time() - started_s


def trials(graph, frames):
    """For each codec, rows of: split, size ratio, CPU share, same top-1, relative error."""
    end = graph.block_count
    whole = StageSession(graph, (0, end))
    rows = collections.defaultdict(list)
    for split in range(end):
        before = StageSession(graph, (0, split)).run if split else dict
        after = StageSession(graph, (split, end)).run
        for frame in frames:
            expected, whole_s = timed(whole.run, frame)
            tensors = before(frame)
            raw_bytes = sum(array.nbytes for array in tensors.values())
            for codec in CODECS_BY_PRECISION["int8"]:
                buffers, encode_s = timed(codecs.encode, tensors, codec)
                wire = b"".join(buffers)
                received, decode_s = timed(codecs.decode, wire, raw_bytes)
                actual, wanted = after(received)["logits"], expected["logits"]
                error = np.abs(actual - wanted).max() / np.abs(wanted).max()
                same = actual.argmax() == wanted.argmax()
                cpu_share = (encode_s + decode_s) / whole_s
                rows[codec].append((split, raw_bytes / len(wire), cpu_share, same, error))
    return rows


def report(codec, rows):
    splits, ratios, cpu_shares, same, errors = np.array(rows).T
    by_split = [splits == split for split in np.unique(splits)]
    ratio = [np.median(ratios[chosen]) for chosen in by_split]
    cpu = [np.median(cpu_shares[chosen]) for chosen in by_split]
    print(
        f"| `{codec}` | {np.median(ratio):.1f}× ({min(ratio):.1f}–{max(ratio):.1f}) "
        f"| {np.median(cpu):.1%} ({max(cpu):.1%}) "
        f"| {same.mean():.1%} ({min(same[chosen].mean() for chosen in by_split):.1%}) "
        f"| {errors.max():.0e} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--images", type=Path, help="a folder of pictures to crop instead")
    options = parser.parse_args()
    paths = [resnet.cat_picture().with_name(name) for name in SAMPLES]
    if options.images:
        paths = sorted(filter(is_picture_file, options.images.rglob("*")))
    with tempfile.TemporaryDirectory() as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        graph = store.open(store.add(resnet.pretrained_resnet18()))
        pictures = crops(paths, options.frames)
        frames = [preprocess({PICTURE: pixels}, graph, Preprocessing()) for pixels in pictures]
        rows = trials(graph, frames)
    print(
        f"{len(frames)} crops of {len(paths)} pictures, at {graph.block_count} splits. Measured.\n"
    )
    print(
        "| Codec | Smaller by: median split (range) | CPU: median split (worst) "
        "| Top-1 agreement: all splits (worst) | Largest relative error |\n" + "|---" * 5 + "|"
    )
    for codec, codec_rows in rows.items():
        report(codec, codec_rows)


if __name__ == "__main__":
    main()
