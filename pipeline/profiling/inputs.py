"""Stand-ins for real frames, with which a model is timed before any has arrived."""

import math

import numpy as np
from PIL import Image, ImageDraw

from placerd.pipeline.engines.memory import available_bytes
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.model.pictures import as_tensor, picture_input, size_input
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import Preprocessing

_DISCS = 3000


def made_up_inputs(graph: ModelGraph, *, seed: int = 0) -> Tensors:
    """Zeros would compress far better than real activations, and noise worse."""
    # They are drawn as float64, and copied on the way.
    if 32 * sum(map(math.prod, graph.input_shapes.values())) > available_bytes():
        raise ModelError(f"inputs of the shapes {graph.input_shapes} do not fit in memory")
    rng = np.random.default_rng(seed)
    if wanted := picture_input(graph):
        picture = as_tensor(_dead_leaves(wanted.size, rng), wanted, Preprocessing())
        batch = picture.repeat(graph.input_shapes[wanted.name][0], axis=0)
        return {wanted.name: batch, **size_input(graph, wanted)}
    return {
        spec.name: made_up_tensor(spec.dtype, graph.input_shapes[spec.name], rng)
        for spec in graph.inputs
    }


def noisy_inputs(graph: ModelGraph) -> Tensors:
    """As unlike `made_up_inputs` as may be, in values and in any size that the model leaves open.

    The model need not accept them.
    """
    rng, inputs = np.random.default_rng(2), {}
    for spec in graph.inputs:
        usual = graph.input_shapes[spec.name]
        sizes = zip(usual, spec.shape or usual, strict=True)
        # Detectors need a multiple of their stride, which is 32.
        shape = [fixed or (size - 32 if size >= 64 else size + 1) for size, fixed in sizes]
        if spec.dtype.startswith("float"):
            inputs[spec.name] = made_up_tensor(spec.dtype, tuple(shape), rng)
        else:
            values = rng.integers(0, 256 if spec.dtype.endswith("int8") else 2, shape)
            inputs[spec.name] = np.asarray(values).astype(spec.dtype)
    return inputs


def made_up_tensor(dtype: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if dtype.startswith("float"):
        return np.asarray(rng.standard_normal(shape), dtype)
    # 1 is valid as a token, a mask, a count and a size; a random integer often is not.
    return np.ones(shape, dtype)


def _dead_leaves(size: Size, rng: np.random.Generator) -> Image.Image:
    """Overlapping discs of all sizes, whose edges and flat areas are much like a photograph's."""
    picture = Image.new("RGB", size, "grey")
    draw = ImageDraw.Draw(picture)
    radii = max(size) * np.minimum(0.008 / np.sqrt(rng.random(_DISCS)), 0.3)
    centres = rng.random((_DISCS, 2)) * size
    colours = rng.integers(30, 180, (_DISCS, 1)) + rng.integers(0, 60, (_DISCS, 3))
    for (x, y), radius, colour in zip(centres, radii, colours.tolist(), strict=True):
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour))
    grain = rng.normal(0, 3, (size[1], size[0], 3))
    return Image.fromarray(np.clip(np.asarray(picture) + grain, 0, 255).astype(np.uint8))
