"""Pictures as frames. They travel as they came and become tensors where block 0 runs.

Such a frame is one uint8 array, named `PICTURE`: a picture file, or height × width × RGB.
"""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from placerd.pipeline.model.graph import InputError, ModelGraph
from placerd.pipeline.model.picture_geometry import FORMATS, Size, place
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.messages import Preprocessing
from placerd.pipeline.protocol.wire_arrays import PICTURE as PICTURE

# A phone's 50-megapixel photograph passes; a small file that claims gigabytes does not.
MAX_PIXELS = 64_000_000
# The grey with which YOLO models are trained.
LETTERBOX_GREY = (114, 114, 114)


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
    """How the model takes a picture, if that is all it takes."""
    shape = next(iter(graph.input_shapes.values()), ())
    if len(graph.inputs) != 1 or len(shape) != 4 or not graph.inputs[0].admits((1, *shape[1:])):
        return None
    spec = graph.inputs[0]
    if shape[1] in (1, 3) and shape[3] != 3:
        return PictureInput(spec.name, spec.dtype, (shape[3], shape[2]), shape[1], True)
    if shape[3] in (1, 3):
        return PictureInput(spec.name, spec.dtype, (shape[2], shape[1]), shape[3], False)
    return None


def preprocess(tensors: Tensors, graph: ModelGraph, settings: Preprocessing) -> Tensors:
    """The model's input for a picture. Any other frame comes back as it is."""
    if not is_picture(tensors):
        return tensors
    wanted = picture_input(graph)
    if wanted is None:
        inputs = ", ".join(map(str, graph.inputs))
        raise InputError(f"got a picture, but the model expects {inputs}")
    picture = _fit(open_picture(tensors[PICTURE], at_least=wanted.size), wanted.size, settings)
    return {wanted.name: as_tensor(picture, wanted, settings)}


def open_picture(array: Array, *, at_least: Size | None = None) -> Image.Image:
    """Upright and in RGB. With `at_least`, a large JPEG may be decoded at a smaller size."""
    if array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3 and array.size:
        return Image.fromarray(array)
    if array.dtype != np.uint8 or array.ndim != 1:
        raise InputError(
            "expected a picture file or a uint8 array of height × width × 3, "
            f"but got {array.dtype}{list(array.shape)}"
        )
    try:
        picture: Image.Image = Image.open(io.BytesIO(array.tobytes()), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError(f"{picture.width}×{picture.height} pixels are too many")
        if at_least:
            # Twice the size, so that the resize that follows still smooths as it would have.
            picture.draft("RGB", (2 * max(at_least),) * 2)
        ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except UnidentifiedImageError as error:
        raise InputError(f"the picture is none of {', '.join(FORMATS)}") from error
    except Exception as error:
        raise InputError(f"cannot read the picture: {error}") from error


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


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        # Pillow's own conversion would clip everything above 255 to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture.load()
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _fit(picture: Image.Image, size: Size, settings: Preprocessing) -> Image.Image:
    placement = place(picture.size, size, settings.resize)
    left, top, right, bottom = placement.target
    inner = picture.resize(
        (right - left, bottom - top), Image.Resampling.BILINEAR, placement.source
    )
    if inner.size == size:
        return inner
    canvas = Image.new("RGB", size, LETTERBOX_GREY)
    canvas.paste(inner, (left, top))
    return canvas
