"""Pretrained ResNet-18, and pictures whose classes are known."""

import functools
import hashlib
import os
from importlib import resources
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from placerd.demo import resnet
from tests.support.system import unavailable

CAT_CLASS = 285
COFFEE_CLASS = 967

CACHE = Path(__file__).parents[2] / "build" / "test-models"


def pretrained_resnet18():
    """The model's path. It is built once and shared, so do not change the file."""
    recipe = hashlib.sha256(Path(resnet.__file__).read_bytes()).hexdigest()[:12]
    path = CACHE / recipe / "resnet18.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            built = resnet.build_resnet18(path.with_name(f"{os.getpid()}.onnx"), pretrained=True)
        except resnet.WeightsUnavailableError as error:
            unavailable(str(error))
        built.replace(path)
    return path


def cat_picture():
    return Path(str(resources.files("skimage") / "data" / "chelsea.png"))


def coffee_picture():
    return cat_picture().with_name("coffee.png")


def picture_inputs(path):
    """The model's inputs for a picture file, made without placerd's own preprocessing."""
    with Image.open(path) as picture:
        pixels = np.asarray(picture.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
    normalised = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return {"input": np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)}


def whole_model_logits(inputs):
    """What one plain ONNX Runtime session gives."""
    return _session().run(["logits"], inputs)[0]


@functools.cache
def _session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(pretrained_resnet18(), options)
