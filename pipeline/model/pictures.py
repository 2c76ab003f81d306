"""Pictures as frames. They travel as they came and become tensors where block 0 runs.

Such a frame is one uint8 array, named `PICTURE`: a picture file, or height × width × RGB.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.picture_files import USUAL_MARGIN_RATIO, is_plain, open_picture
from placerd.pipeline.model.picture_geometry import Size, place
from placerd.pipeline.model.picture_resize import resize_linear
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.wire_arrays import PICTURE as PICTURE

# The grey with which YOLO models are trained.
LETTERBOX_GREY = (114, 114, 114)
# A classifier's 224 pixels then come from a 720p JPEG decoded at half its size, in half the time.
# Scores move about as far as they do when the picture is saved again at another quality.
CLASSIFIER_MARGIN_RATIO = 1.5
# RT-DETR's own exporter adds this input, and scales the boxes by it.
SIZE_INPUT = "orig_target_sizes"


@dataclass(frozen=True)
class PictureInput:
    """The input of a model that takes the picture."""

    name: str
    dtype: str
    size: Size
    channels: int
    channels_first: bool


def is_picture(tensors: Tensors) -> bool:
    return tensors.keys() == {PICTURE}


def picture_input(graph: ModelGraph) -> PictureInput | None:
    """How the model takes a picture, if that is all it takes besides the picture's size."""
    specs = [spec for spec in graph.inputs if spec.name != SIZE_INPUT]
    shape = graph.input_shapes[specs[0].name] if len(specs) == 1 else ()
    if len(shape) != 4 or not specs[0].admits((1, *shape[1:])):
        return None
    spec = specs[0]
    if shape[1] in (1, 3) and shape[3] != 3:
        return PictureInput(spec.name, spec.dtype, (shape[3], shape[2]), shape[1], True)
    if shape[3] in (1, 3):
        return PictureInput(spec.name, spec.dtype, (shape[2], shape[1]), shape[3], False)
    return None


def preprocess(tensors: Tensors, graph: ModelGraph, settings: Preprocessing) -> Tensors:
    """The model's input for a picture. Any other frame comes back as it is."""
    if not is_picture(tensors):
        return tensors
    if settings.error:
        raise InputError(settings.error)
    wanted = picture_input(graph)
    if wanted is None:
        inputs = ", ".join(map(str, graph.inputs))
        raise InputError(f"got a picture, but the model expects {inputs}")
    opened = open_picture(tensors[PICTURE], at_least=wanted.size, margin_ratio=_margin(settings))
    picture = _fit(opened, wanted.size, settings)
    return {wanted.name: as_tensor(picture, wanted, settings), **size_input(graph, wanted)}


def size_input(graph: ModelGraph, wanted: PictureInput) -> Tensors:
    """For a model that asks: the input's own size, so that its boxes come in the input's pixels."""
    return {s.name: np.array([wanted.size], s.dtype) for s in graph.inputs if s.name == SIZE_INPUT}


def suits_old_peer(picture: Array, wanted: PictureInput, settings: Preprocessing) -> bool:
    """Whether a peer that runs 0.1.0 would make the same input of this picture."""
    return not settings.needs_new_peer and is_plain(
        picture, at_least=wanted.size, margin_ratio=_margin(settings)
    )


def as_tensor(picture: Image.Image, wanted: PictureInput, settings: Preprocessing) -> Array:
    """Normalised for a model that takes floats; the plain pixels for one that takes integers."""
    bands = picture.convert("L").split() if wanted.channels == 1 else picture.split()
    ordered = bands[::-1] if settings.channel_order == "bgr" else bands
    planes = np.stack([np.asarray(band) for band in ordered])
    if wanted.dtype.startswith("float"):
        moments = np.array([settings.mean, settings.std], np.float32)
        mean, std = moments[:, : wanted.channels, None, None]
        planes = planes * (1 / (255 * std))
        planes -= mean / std
    elif wanted.dtype == "int8":
        planes = planes.astype(np.int16) - 128
    laid_out = planes if wanted.channels_first else planes.transpose(1, 2, 0)
    return np.ascontiguousarray(laid_out[np.newaxis], wanted.dtype)


def _margin(settings: Preprocessing) -> float:
    is_for_classifier = settings.antialias and settings.resize != "letterbox"
    # An export that says how it is fed is held to its exporter's own scores.
    is_exact = settings.needs_new_peer
    return CLASSIFIER_MARGIN_RATIO if is_for_classifier and not is_exact else USUAL_MARGIN_RATIO


def _fit(picture: Image.Image, size: Size, settings: Preprocessing) -> Image.Image:
    placement = place(
        picture.size,
        size,
        settings.resize,
        crop_margin=settings.crop_margin,
        centred=settings.centred,
    )
    left, top, right, bottom = placement.target
    inner_size = (right - left, bottom - top)
    if settings.antialias:
        inner = picture.resize(inner_size, Image.Resampling.BILINEAR, placement.source)
    else:
        inner = resize_linear(picture, inner_size, placement.source)
    if inner.size == size:
        return inner
    canvas = Image.new("RGB", size, LETTERBOX_GREY)
    canvas.paste(inner, (left, top))
    return canvas
