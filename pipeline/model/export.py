"""Turns a PyTorch model into an ONNX file, and checks that the two agree."""

import importlib.util
import inspect
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from placerd.core.errors import PlacerdError
from placerd.support.user_code import blamed_on, load_function

OPSET = 18
DEFAULT_SHAPE = (1, 3, 224, 224)
# Relative to an output's peak. The two runtimes add up in different orders.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Recipe:
    """A module, and a call of it to record."""

    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    by_keyword: bool = False
    open_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)


class _Flat(torch.nn.Module):
    """Takes and returns plain tuples of tensors, as ONNX does."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model = recipe.module
        self._keywords = list(recipe.inputs) if recipe.by_keyword else None

    def named_outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._keywords:
            return _named(self.model(**dict(zip(self._keywords, inputs, strict=True))), "output")
        return _named(self.model(*inputs), "output")

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())


def load_recipe(spec: str, *, shape: Sequence[int] | None, pretrained: bool) -> Recipe:
    """From `torchvision:NAME`, `timm:NAME` or `file.py:function`."""
    source, _, name = spec.rpartition(":")
    torch.manual_seed(0)
    if source.endswith(".py"):
        return _from_file(spec, shape or DEFAULT_SHAPE)
    if source not in ("torchvision", "timm"):
        raise PlacerdError(f"{spec!r} is none of torchvision:NAME, timm:NAME and file.py:function")
    load = _from_torchvision if source == "torchvision" else _from_timm
    try:
        module, usual_shape = load(name, pretrained)
    except ModuleNotFoundError:
        raise
    except OSError as error:
        raise PlacerdError(
            f"cannot fetch the weights of {spec}: {error}. --untrained needs no download."
        ) from error
    except Exception as error:
        raise PlacerdError(f"cannot load {spec}: {error}") from error
    return Recipe(module, {"input": torch.randn(*(shape or usual_shape))})


def export_onnx(recipe: Recipe, path: Path) -> None:
    """Write `path`, and a weights file beside it if the model is over 2 GB."""
    flat = _Flat(recipe).eval()
    try:
        with torch.no_grad():
            expected = flat.named_outputs(*recipe.inputs.values())
    except Exception as error:
        shapes = {name: list(tensor.shape) for name, tensor in recipe.inputs.items()}
        raise PlacerdError(f"the model fails on inputs of the shapes {shapes}: {error}") from error
    if not path.parent.is_dir():
        raise PlacerdError(f"there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".placerd-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        try:
            _record(flat, recipe, list(expected), draft)
            actual = _run(draft, recipe.inputs)
        except Exception as error:
            raise PlacerdError(f"the model cannot be exported: {error}") from error
        _compare(actual, expected)
        for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
            file.replace(path.parent / file.name)


def _from_torchvision(name: str, pretrained: bool) -> tuple[torch.nn.Module, Sequence[int]]:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    size = getattr(weights.transforms(), "crop_size", DEFAULT_SHAPE[2:])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = models.get_model(name, weights=weights if pretrained else None)
    return module, (1, 3, size[0], size[-1])


def _from_timm(name: str, pretrained: bool) -> tuple[torch.nn.Module, Sequence[int]]:
    import timm

    module = timm.create_model(name, pretrained=pretrained, exportable=True)
    return module, (1, *module.pretrained_cfg["input_size"])


def _from_file(spec: str, shape: Sequence[int]) -> Recipe:
    function = load_function(spec)
    with blamed_on(spec):
        made = function()
    match made:
        case torch.nn.Module():
            return Recipe(made, {"input": torch.randn(*shape)})
        case (torch.nn.Module() as module, example, *rest) if len(rest) < 2:
            inputs = _named(example, "input")
            return Recipe(module, inputs, isinstance(example, Mapping), *rest)
    raise PlacerdError(
        f"{spec} must return a torch.nn.Module, or one and its example inputs, "
        f"not a {type(made).__name__}"
    )


def _named(value: object, name: str) -> dict[str, torch.Tensor]:
    """The tensors in a nest of dicts and lists. A dict's keys become their names."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    parts: list[tuple[str, object]] = []
    if isinstance(value, Mapping):
        top = name in ("input", "output")
        parts = [(str(key) if top else f"{name}_{key}", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"{name}_{index}", part) for index, part in enumerate(value)]
    return {key: tensor for label, part in parts for key, tensor in _named(part, label).items()}


def _record(flat: _Flat, recipe: Recipe, output_names: list[str], path: Path) -> None:
    """With PyTorch's current exporter where onnxscript is installed, and else by tracing."""
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": dict(recipe.open_axes)}
    current = "dynamic_shapes" in inspect.signature(torch.onnx.export).parameters
    if current and importlib.util.find_spec("onnxscript"):
        options = {"dynamo": True, "external_data": False, "verbose": False}
        if recipe.open_axes:
            axes = tuple(dict(recipe.open_axes.get(name, {})) for name in recipe.inputs)
            options["dynamic_shapes"] = (axes,)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            flat,
            tuple(recipe.inputs.values()),
            str(path),
            input_names=list(recipe.inputs),
            output_names=output_names,
            opset_version=OPSET,
            **options,
        )


def _run(path: Path, inputs: dict[str, torch.Tensor]) -> list[Any]:
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    feed = {value.name: inputs[value.name].numpy() for value in session.get_inputs()}
    return list(session.run(None, feed))


def _compare(actual: list[Any], expected: dict[str, torch.Tensor]) -> None:
    for array, (name, tensor) in zip(actual, expected.items(), strict=True):
        wanted = tensor.numpy().astype(np.float64)
        margin = TOLERANCE * np.abs(wanted).max(where=np.isfinite(wanted), initial=0)
        if array.shape != wanted.shape or not np.allclose(array, wanted, 0, margin, equal_nan=True):
            raise PlacerdError(
                f"the exported model's {name!r} differs from PyTorch's, so nothing was written. "
                "Does the model use random numbers, or keep state between calls?"
            )
