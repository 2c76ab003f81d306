"""A model's description, in the forms that clients of the Open Inference Protocol read."""

import math
from typing import Any

from placerd.pipeline.protocol.description import Description, TensorDescription
from placerd.web.oip_messages import DATATYPES

PLATFORM = "onnxruntime_onnx"
VERSION = "1"
_YOLO_STRIDE = 32


def model_metadata(name: str, description: Description) -> dict[str, Any]:
    def described(tensor: TensorDescription) -> dict[str, Any]:
        return {"name": tensor.name, "datatype": _datatype(tensor), "shape": _sizes(tensor)}

    return {
        "name": name,
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": list(map(described, description.inputs)),
        "outputs": list(map(described, description.outputs)),
    }


def model_config(name: str, description: Description) -> dict[str, Any]:
    """Triton's extension, which is all that Ultralytics reads."""

    def described(tensor: TensorDescription) -> dict[str, Any]:
        data_type = f"TYPE_{_datatype(tensor)}"
        return {"name": tensor.name, "data_type": data_type, "dims": _sizes(tensor)}

    return {
        "name": name,
        "platform": PLATFORM,
        "max_batch_size": 0,
        "input": list(map(described, description.inputs)),
        "output": list(map(described, description.outputs)),
        # Older versions of Ultralytics evaluate this, so it is written anew from parsed values.
        "parameters": {"metadata": {"string_value": repr(_ultralytics_metadata(description))}},
    }


def label_map(description: Description) -> str:
    """The file that Frigate's `labelmap_path` names."""
    labels = sorted(description.labels.items())
    return "".join(f"{number} {' '.join(label.split())}\n" for number, label in labels)


def _datatype(tensor: TensorDescription) -> str:
    return DATATYPES.get(tensor.dtype, "BYTES")


def _sizes(tensor: TensorDescription) -> list[int]:
    return [-1] if tensor.shape is None else [-1 if n is None else n for n in tensor.shape]


def _ultralytics_metadata(description: Description) -> dict[str, Any]:
    form, shape = description.output_format, description.inputs[0].shape or ()
    notes: dict[str, Any] = {"names": description.labels} if description.labels else {}
    if description.picture_size is None or len(shape) != 4:
        return notes
    width, height = description.picture_size
    if form.keypoint_shape:
        notes["kpt_shape"] = list(form.keypoint_shape)
    return notes | {
        "task": _ultralytics_task(description),
        "imgsz": [height, width],
        # Ultralytics rounds the size up to a multiple of this.
        "stride": math.gcd(_YOLO_STRIDE, width, height),
        "batch": shape[0] or 1,
        "channels": 1 if shape[1] == 1 else 3,
        "end2end": form.layout == "end-to-end",
        "args": {"dynamic": None in shape[2:]},
    }


def _ultralytics_task(description: Description) -> str:
    form = description.output_format
    tasks = {"segment": form.segments, "obb": form.oriented, "pose": form.keypoint_shape}
    usual = "classify" if description.task == "classify" else "detect"
    return next((task for task, is_so in tasks.items() if is_so), usual)
