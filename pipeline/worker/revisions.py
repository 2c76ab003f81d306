"""Reads a model's files into a revision, and describes a revision from what was read then."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.describe import describe
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.messages import ModelSettings, Revision
from placerd.pipeline.result_decoder import ResultDecoder
from placerd.pipeline.tasks import BUILT_IN_TASKS
from placerd.pipeline.tasks_labels import read_labels

ID_DIGITS = 16


def read_revision(name: str, settings: ModelSettings, store: ModelStore) -> Revision:
    """Stores the model. Raises a `PlacerdError` if a file is missing, or is no ONNX model."""
    task = settings.task
    task_file = None if task.task in BUILT_IN_TASKS else (task.task or "").rpartition(":")[0]
    for file in filter(None, (settings.path, task.labels, task_file)):
        if not (os.access(file, os.R_OK) and Path(file).is_file()):
            raise ModelError(f"cannot use the model: {file} is not a file that this user can read")
    model_id = store.add(Path(settings.path))
    labels, task_code = None, b""
    # Tensors are served whatever these two hold. Whoever needs them is told what is wrong.
    with contextlib.suppress(PlacerdError):
        labels = read_labels(Path(task.labels)) if task.labels else None
    with contextlib.suppress(OSError):
        task_code = Path(task_file).read_bytes() if task_file else b""
    parts = msgspec.json.encode([name, replace(settings, reloads=0), model_id, labels, task_code])
    digest = hashlib.sha256(parts).hexdigest()[:ID_DIGITS]
    return Revision(id=digest, settings=settings, model_id=model_id, labels=labels)


def describe_revision(revision: Revision, graph: ModelGraph) -> Description:
    """With the labels that came with the model: the file may hold its successor's by now.

    Labels that cannot be used are read anew, so that mending their file is enough.
    """
    task = revision.settings.task
    if revision.labels is not None:
        unlabelled = describe(graph, replace(task, labels=None))
        kept = replace(unlabelled, labels=revision.labels, settings=task, revision=revision.id)
        if not decoding_fault(kept):
            return kept
    return replace(describe(graph, task), revision=revision.id)


def decoding_fault(description: Description) -> str | None:
    """Why no picture can get a result. A task of the user's own is not run in the worker."""
    if description.task not in BUILT_IN_TASKS and description.settings.task:
        return description.preprocessing.error
    try:
        ResultDecoder(description)
    except PlacerdError as error:
        return str(error)
    return None
