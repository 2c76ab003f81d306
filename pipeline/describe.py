"""Works out a model's task, labels and preprocessing, from the model and the config."""

from pathlib import Path

from msgspec.structs import replace

from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.last_layer import last_layer
from placerd.pipeline.model.metadata import DETECTOR_TASKS
from placerd.pipeline.model.pictures import SIZE_INPUT, picture_input
from placerd.pipeline.protocol.description import (
    Description,
    OutputFormat,
    OutputLayout,
    Preprocessing,
    TaskSettings,
    TensorDescription,
    Triple,
)
from placerd.pipeline.tasks_labels import read_labels

# No mean or standard deviation of pixels in 0..1 comes near this.
MAX_MOMENT = 4.0

_PLAIN = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))


def describe(graph: ModelGraph, settings: TaskSettings) -> Description:
    """Reads the labels file anew, so that one which has been mended needs no restart."""
    preprocessing = preprocessing_for(graph, settings)
    picture = picture_input(graph)
    return Description(
        name=graph.name,
        inputs=tuple(TensorDescription(s.name, s.dtype, s.shape) for s in graph.inputs),
        outputs=tuple(TensorDescription(s.name, s.dtype, s.shape) for s in graph.outputs),
        task=_task(graph, settings),
        labels=read_labels(Path(settings.labels)) if settings.labels else graph.metadata.names,
        picture_size=picture.size if picture else None,
        preprocessing=preprocessing,
        output_format=_output_format(graph, settings),
        settings=settings,
    )


def preprocessing_for(graph: ModelGraph, settings: TaskSettings) -> Preprocessing:
    """The config's settings, completed with what models of this kind are trained on."""
    usual = _usual_preprocessing(graph, settings)
    chosen = replace(
        usual,
        resize=settings.resize or usual.resize,
        crop_margin=usual.crop_margin or settings.resize is not None,
        mean=settings.mean or usual.mean,
        std=settings.std or usual.std,
    )
    # `rgb` stands in every config that 0.1.0 installed. It counts beside a mean of the user's own,
    # which is how YOLOX's first release was trained.
    if settings.channel_order == "bgr" or any(chosen.mean):
        chosen = replace(chosen, channel_order=settings.channel_order)
    picture = picture_input(graph)
    if picture and picture.dtype.startswith("float"):
        return replace(chosen, error=_scale_error(settings))
    return chosen


def _task(graph: ModelGraph, settings: TaskSettings) -> str:
    # `classify` stands in every config that 0.1.0 installed, so it says nothing against a detector.
    if settings.task not in (None, "classify"):
        return str(settings.task)
    if _is_detector(graph) or settings.layout != "auto":
        return "yolo"
    return settings.task or graph.metadata.task or "classify"


def _is_detector(graph: ModelGraph) -> bool:
    if graph.metadata.yolov5:
        # That exporter leaves the same notes in a classifier.
        return len(graph.outputs[0].shape or ()) != 2
    return graph.metadata.task in DETECTOR_TASKS or _takes_size(graph)


def _takes_size(graph: ModelGraph) -> bool:
    outputs = {spec.name for spec in graph.outputs}
    return SIZE_INPUT in graph.input_shapes and outputs == {"labels", "boxes", "scores"}


def _layout(graph: ModelGraph, settings: TaskSettings) -> OutputLayout:
    if _takes_size(graph):
        # Its boxes come out as corners in pixels, also for someone who sets `layout: rt-detr`.
        return "end-to-end"
    if settings.layout != "auto":
        return settings.layout
    if graph.metadata.rt_detr:
        return "rt-detr"
    return "end-to-end" if graph.metadata.end_to_end else "auto"


def _usual_preprocessing(graph: ModelGraph, settings: TaskSettings) -> Preprocessing:
    metadata, layout = graph.metadata, _layout(graph, settings)
    if SIZE_INPUT in graph.input_shapes:
        return replace(_PLAIN, size_input=SIZE_INPUT)
    if layout == "rt-detr":
        return replace(_PLAIN, antialias=False)
    if layout == "yolox":
        yolox = replace(_PLAIN, resize="letterbox", antialias=False, centred=False)
        return replace(yolox, std=(1 / 255,) * 3, channel_order="bgr")
    if _is_detector(graph) or metadata.task not in (None, "classify"):
        return replace(_PLAIN, resize="letterbox", antialias=False)
    if layout != "auto" or settings.task == "yolo":
        return replace(_PLAIN, resize="letterbox")
    if metadata.task == "classify":
        picture = picture_input(graph)
        is_square = picture is None or picture.size[0] == picture.size[1]
        return replace(_PLAIN, resize="crop", crop_margin=False) if is_square else _PLAIN
    if metadata.yolov5:
        return Preprocessing(resize="crop", crop_margin=False, antialias=False)
    return Preprocessing()


def _scale_error(settings: TaskSettings) -> str | None:
    """Says how to mend a mean or standard deviation that was typed for pixels in 0..255."""

    def scaled(values: Triple) -> str:
        return f"[{', '.join(f'{value / 255:.4g}' for value in values)}]"

    typed = {key: v for key, v in (("mean", settings.mean), ("std", settings.std)) if v}
    if all(max(map(abs, values)) <= MAX_MOMENT for values in typed.values()):
        return None
    if settings.std is None:
        # Such a mean alone is Caffe's recipe, which divides by nothing.
        typed["std"] = (1, 1, 1)
    if settings.mean and max(map(abs, settings.mean)) <= 1:
        del typed["mean"]
    fixes = " and ".join(f"{key}: {scaled(values)}" for key, values in typed.items())
    return (
        "source.mean and source.std are for pixels scaled to 0–1, but were typed for 0–255; "
        f"divided by 255, they are {fixes}"
    )


def _output_format(graph: ModelGraph, settings: TaskSettings) -> OutputFormat:
    metadata, last = graph.metadata, last_layer(graph.package.model.graph)
    scores = settings.scores
    if scores == "auto" and last == "probabilities":
        scores = "probabilities"
    return OutputFormat(
        layout=_layout(graph, settings),
        scores=scores,
        ends_linear=last == "linear",
        from_ultralytics=metadata.task is not None,
        class_count=max(metadata.names) + 1 if metadata.names else None,
        segments=metadata.task == "segment",
        oriented=metadata.task == "obb",
        keypoint_shape=_keypoint_shape(graph) if metadata.task == "pose" else None,
    )


def _keypoint_shape(graph: ModelGraph) -> tuple[int, int] | None:
    """Early exports do not note it. The length of a row tells, unless it suits both 2 and 3."""
    metadata, shape = graph.metadata, graph.outputs[0].shape or ()
    if metadata.keypoint_shape or len(shape) != 3:
        return metadata.keypoint_shape
    length, used = (shape[2], 6) if metadata.end_to_end else (shape[1], 4 + len(metadata.names))
    left = (length or 0) - used
    fitting = [(left // values, values) for values in (2, 3) if left > 0 and left % values == 0]
    return fitting[0] if len(fitting) == 1 and metadata.names else None
