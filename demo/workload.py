"""The model, the frames to send, and the answer that each must get."""

import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from placerd.core.errors import PlacerdError
from placerd.demo.camera import write_imagenet_labels
from placerd.demo.feeder import Sample
from placerd.demo.resnet import WeightsUnavailableError, build_resnet18
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.pictures import PICTURE, picture_input, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.frames import MAX_PICTURE_BYTES

# More than are ever in flight, so that a result in the wrong place cannot pass for the right one.
MADE_UP_FRAMES = 17
# Each costs a run of the whole model before the story can start.
MAX_PICTURES = 50


@dataclass(frozen=True)
class DemoWorkload:
    name: str
    model_path: Path
    input_shapes: dict[str, list[int]]
    samples: list[Sample]
    frame_s: float
    """What the whole model takes on one core of this machine."""
    notices: list[str]
    takes_pictures: bool
    labels: Path | None

    @property
    def input_bytes(self) -> int:
        return sum(array.nbytes for array in self.samples[0].inputs.values())


def prepare_workload(folder: Path, model: Path | None, images: Path | None) -> DemoWorkload:
    notices: list[str] = []
    path, labels = (model.resolve(), None) if model else _resnet18(folder, notices)
    store = ModelStore(folder / "models", limit_bytes=0)
    graph = store.open(store.add(path))
    frames = _pictures(images, graph, notices) if images else list(_made_up_frames(graph))
    samples, frame_s = _run_whole(path, frames)
    if all(sample.matches(samples[0].expected) for sample in samples):
        notices.append("Every frame gives the same outputs, so a mix-up would go unseen.")
    shapes = {name: list(shape) for name, shape in graph.input_shapes.items()}
    return DemoWorkload(
        name=model.name if model else "ResNet-18",
        model_path=path,
        input_shapes=shapes,
        samples=samples,
        frame_s=frame_s,
        notices=notices,
        takes_pictures=picture_input(graph) is not None,
        labels=labels,
    )


def _resnet18(folder: Path, notices: list[str]) -> tuple[Path, Path | None]:
    """The model's file, and that of its labels."""
    path = folder / "resnet18.onnx"
    try:
        return build_resnet18(path, pretrained=True), write_imagenet_labels(folder / "labels.txt")
    except WeightsUnavailableError as error:
        notices.append(f"Using seeded weights, whose classes mean nothing: {error}")
        return build_resnet18(path, pretrained=False), None


def _pictures(folder: Path, graph: ModelGraph, notices: list[str]) -> list[Tensors]:
    if not picture_input(graph):
        inputs = ", ".join(map(str, graph.inputs))
        raise PlacerdError(f"--images needs a model that takes a picture; this one takes {inputs}")
    frames: list[Tensors] = []
    skipped: list[str] = []
    for path in _visible_files(folder):
        if len(frames) == MAX_PICTURES:
            notices.append(f"Using only the first {MAX_PICTURES} pictures in {folder}.")
            break
        try:
            # Not the whole of a film that lies among the photographs.
            frames.append(_as_inputs(np.fromfile(path, np.uint8, MAX_PICTURE_BYTES), graph))
        except (InputError, OSError) as error:
            skipped.append(f"{path.relative_to(folder)} ({error})")
    if not frames:
        raise PlacerdError(f"no picture in {folder}{f', only {skipped[0]}' if skipped else ''}")
    if skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        notices.append(f"Skipped {skipped[0]}{more}.")
    return frames


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden:
            yield path


def _made_up_frames(graph: ModelGraph) -> Iterator[Tensors]:
    random = np.random.default_rng(0)
    for _ in range(MADE_UP_FRAMES):
        if picture_input(graph):
            yield _as_inputs(_blotches(random), graph)
        else:
            yield {
                spec.name: _noise(random, graph.input_shapes[spec.name], np.dtype(spec.dtype))
                for spec in graph.inputs
            }


def _blotches(random: np.random.Generator) -> np.ndarray:
    """Soft patches of colour with some grain, which compress about as a photograph does."""
    patches = Image.fromarray(random.integers(0, 240, (6, 6, 3), np.uint8))
    smooth = np.asarray(patches.resize((224, 224), Image.Resampling.BILINEAR))
    return np.asarray(smooth + random.integers(0, 16, smooth.shape, np.uint8))


def _noise(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    # Integers are often indices or masks, for which only 0 and 1 are sure to be valid.
    values = random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
    return np.asarray(values, dtype)


def _as_inputs(picture: np.ndarray, graph: ModelGraph) -> Tensors:
    return preprocess({PICTURE: picture}, graph, Preprocessing())


def _run_whole(path: Path, frames: list[Tensors]) -> tuple[list[Sample], float]:
    """The reference is one plain session on the user's file, with none of placerd in between."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    samples, ends_s = [], [time.perf_counter()]
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        # A few more runs than frames, so that a single picture is timed fairly too.
        for inputs in [*frames, frames[0], frames[0]]:
            samples.append(
                Sample(inputs, dict(zip(names, session.run(names, inputs), strict=True)))
            )
            ends_s.append(time.perf_counter())
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise PlacerdError(f"ONNX Runtime cannot run {path}: {error}") from error
    frame_s = statistics.median(end - start for start, end in itertools.pairwise(ends_s))
    return samples[: len(frames)], frame_s
