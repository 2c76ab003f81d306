"""ResNet-18 as an ONNX file, built without PyTorch."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from placerd.core.errors import PlacerdError
from placerd.support.files import replacing

WEIGHTS_REPOSITORY = "timm/resnet18.a1_in1k"
WEIGHTS_FILE = "model.safetensors"

INPUT_SHAPE = (1, 3, 224, 224)
CLASS_COUNT = 1000
LAYER_WIDTHS = (64, 128, 256, 512)
BATCH_NORM_EPSILON = 1e-5
# Old enough for every ONNX Runtime that placerd supports.
OPSET, IR_VERSION = 17, 8

Weights = Mapping[str, np.ndarray]


class WeightsUnavailableError(PlacerdError):
    """The pretrained weights are not in the cache, and cannot be downloaded."""


def build_resnet18(path: Path, *, pretrained: bool) -> Path:
    """Write the model: `input` is a normalised picture, `logits` are ImageNet's classes.

    Without `pretrained` the weights come from a fixed seed. That costs the same to run, but the
    classes mean nothing.
    """
    builder = _Builder(load_file(fetch_weights()) if pretrained else None)
    with replacing(path) as draft:
        draft.write_bytes(builder.model().SerializeToString())
    return path


def fetch_weights() -> Path:
    return fetch(WEIGHTS_REPOSITORY, WEIGHTS_FILE)


def fetch(repository: str, file: str) -> Path:
    """The file in Hugging Face's cache, downloaded first if need be."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # One try, because the download itself retries for a long time when offline.
        url = hub.hf_hub_url(repository, file)
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # Its errors come from a different HTTP library in each release.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise WeightsUnavailableError(f"cannot download {repository}: {cause}") from error


class _Builder:
    """Each method appends to the graph and returns the name of its output."""

    def __init__(self, weights: Weights | None) -> None:
        self._weights = weights
        self._random = np.random.default_rng(18)
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def model(self) -> onnx.ModelProto:
        self._classifier(self._layers(self._stem("input")))
        graph = helper.make_graph(
            self._nodes,
            "resnet18",
            [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, INPUT_SHAPE)],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, (1, CLASS_COUNT))],
            self._initializers,
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def _stem(self, x: str) -> str:
        x = self._convolution(x, "conv1", "bn1", (LAYER_WIDTHS[0], 3, 7, 7), stride=2)
        x = self._node("Relu", "relu", x)
        return self._node(
            "MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
        )

    def _layers(self, x: str) -> str:
        channels = LAYER_WIDTHS[0]
        for number, width in enumerate(LAYER_WIDTHS, start=1):
            x = self._residual(x, f"layer{number}.0", channels, width)
            x = self._residual(x, f"layer{number}.1", width, width)
            channels = width
        return x

    def _residual(self, x: str, name: str, channels: int, width: int) -> str:
        stride = width // channels
        y = self._convolution(x, f"{name}.conv1", f"{name}.bn1", (width, channels, 3, 3), stride)
        y = self._node("Relu", f"{name}.relu1", y)
        y = self._convolution(y, f"{name}.conv2", f"{name}.bn2", (width, width, 3, 3), stride=1)
        if stride > 1:
            shape = (width, channels, 1, 1)
            x = self._convolution(x, f"{name}.downsample.0", f"{name}.downsample.1", shape, stride)
        return self._node("Relu", f"{name}.relu2", self._node("Add", f"{name}.add", y, x))

    def _classifier(self, x: str) -> str:
        x = self._node("Flatten", "flatten", self._node("GlobalAveragePool", "pool", x))
        if self._weights is None:
            weight, bias = self._seeded((CLASS_COUNT, LAYER_WIDTHS[-1]))
        else:
            weight, bias = self._weights["fc.weight"], self._weights["fc.bias"]
        return self._node("Gemm", "logits", x, *self._parameters("fc", weight, bias), transB=1)

    def _convolution(
        self, x: str, name: str, norm: str, shape: tuple[int, ...], stride: int
    ) -> str:
        if self._weights is None:
            weight, bias = self._seeded(shape)
        else:
            weight, bias = _fold_batch_norm(self._weights, name, norm)
        parameters = self._parameters(name, weight, bias)
        pads = [shape[-1] // 2] * 4
        return self._node("Conv", name, x, *parameters, strides=[stride] * 2, pads=pads)

    def _seeded(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        # Scaled by the fan-in, so that activations neither fade nor explode on the way through.
        scale = float(np.prod(shape[1:])) ** -0.5
        return scale * self._random.standard_normal(shape, np.float32), np.zeros(shape[0])

    def _parameters(self, name: str, weight: np.ndarray, bias: np.ndarray) -> list[str]:
        named = {f"{name}.weight": weight, f"{name}.bias": bias}
        for key, array in named.items():
            self._initializers.append(numpy_helper.from_array(array.astype(np.float32), key))
        return list(named)

    def _node(self, operator: str, name: str, *inputs: str, **attributes: int | list[int]) -> str:
        node = helper.make_node(operator, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._nodes.append(node)
        return name


def _fold_batch_norm(weights: Weights, name: str, norm: str) -> tuple[np.ndarray, np.ndarray]:
    """One convolution that does what `name` followed by `norm` does at inference."""
    gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
    weight = weights[f"{name}.weight"] * gain[:, None, None, None]
    return weight, weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
