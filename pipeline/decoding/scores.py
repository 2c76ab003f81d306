"""A classifier's output as probabilities."""

import numpy as np

from placerd.pipeline.decoding.errors import TaskError
from placerd.pipeline.protocol.codecs import Array
from placerd.pipeline.protocol.description import OutputFormat

# What half precision and quantisation may add to a probability, or to the sum of them all.
ROUNDING = 0.01


def count_classes(output: Array) -> int:
    if output.size == 0 or output.size != max(output.shape, default=1):
        raise TaskError(
            f"classify needs one score for each class, but the model gives {list(output.shape)}; "
            "choose another source.task, such as yolo for a detector"
        )
    return output.size


def probabilities(output: Array, form: OutputFormat) -> Array:
    """One for each class."""
    scores = output.astype(np.float64).ravel()
    if np.isnan(scores).any() or np.isinf(scores.max()):
        raise TaskError("the model's scores are not numbers")
    if form.scores != "logits" and output.dtype in (np.uint8, np.int8):
        # Quantised probabilities, as models converted from TensorFlow Lite give them.
        plain = (scores - np.iinfo(output.dtype).min) / 255
        if output.dtype == np.uint8 or form.scores != "auto" or abs(plain.sum() - 1) < 0.1:
            return plain
    if not _are_logits(scores, form):
        return scores.clip(0, 1)
    if len(scores) == 1:
        return np.asarray(1 / (1 + np.exp(-scores)))
    powers = np.exp(scores - scores.max())
    return np.asarray(powers / powers.sum())


def _are_logits(scores: Array, form: OutputFormat) -> bool:
    low, high = scores.min(), scores.max()
    if form.scores == "probabilities" and (low < -ROUNDING or high > 1 + ROUNDING):
        raise TaskError(
            f"the model's scores run from {low:.3g} to {high:.3g}, so they are not probabilities; "
            "set source.scores to logits"
        )
    if form.scores != "auto":
        return form.scores == "logits"
    if len(scores) == 1:
        raise TaskError(
            "the model gives one score, which could be a logit, a probability or a measurement; "
            "set source.scores to logits or probabilities, or write a source.task of your own"
        )
    if low < 0 or high > 1 + ROUNDING:
        return True
    if abs(scores.sum() - 1) <= ROUNDING:
        return False
    if form.ends_linear:
        return True
    raise TaskError(
        "the model's scores lie between 0 and 1 but do not sum to 1, so they could be logits or "
        "independent probabilities, as from a sigmoid; set source.scores to logits or probabilities"
    )
