"""Works out a model's task, labels and preprocessing, from the model and the config."""

from pathlib import Path

from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.pictures import picture_input
from placerd.pipeline.protocol.description import (
    Description,
    Preprocessing,
    TaskSettings,
    TensorDescription,
)
from placerd.pipeline.tasks_labels import read_labels


def preprocessing_for(graph: ModelGraph, settings: TaskSettings) -> Preprocessing:
    """The config's settings, completed with what the task's models usually expect."""
    usual = Preprocessing()
    if settings.task == "yolo":
        usual = Preprocessing(resize="letterbox", mean=(0, 0, 0), std=(1, 1, 1))
    return Preprocessing(
        resize=settings.resize or usual.resize,
        mean=settings.mean or usual.mean,
        std=settings.std or usual.std,
        channel_order=settings.channel_order,
    )


def describe(graph: ModelGraph, settings: TaskSettings) -> Description:
    """Reads the labels file anew, so that one which has been mended needs no restart."""
    picture = picture_input(graph)
    return Description(
        name=graph.name,
        inputs=tuple(TensorDescription(s.name, s.dtype, s.shape) for s in graph.inputs),
        outputs=tuple(TensorDescription(s.name, s.dtype, s.shape) for s in graph.outputs),
        task=settings.task or "classify",
        labels=read_labels(Path(settings.labels)) if settings.labels else {},
        picture_size=picture.size if picture else None,
        preprocessing=preprocessing_for(graph, settings),
        settings=settings,
    )
