"""The objects that a detector found, with their shapes in the picture's own pixels."""

from collections.abc import Iterator

import numpy as np

from placerd.pipeline.decoding.candidates import Candidates, read_candidates
from placerd.pipeline.decoding.layouts import DetectorOutput, layout_of
from placerd.pipeline.decoding.outlines import outline
from placerd.pipeline.decoding.overlaps import suppress, suppress_oriented
from placerd.pipeline.model.picture_geometry import Placement
from placerd.pipeline.protocol.codecs import Array

MAX_CANDIDATES = 3000
MAX_DETECTIONS = 300


def find_objects(output: DetectorOutput, min_score: float, max_overlap: float) -> Candidates:
    """Each object once, best first."""
    layout = layout_of(output)
    found = read_candidates(output, layout, min_score)
    found = found.take(np.arange(min(len(found.scores), MAX_CANDIDATES)))
    if layout in ("end-to-end", "rt-detr"):
        # These keep one box for each object, so boxes that overlap are a crowd.
        return found
    if output.form.oriented:
        angles = found.extras[:, -1]
        return found.take(
            suppress_oriented(found.corners, angles, found.classes, max_overlap, MAX_DETECTIONS)
        )
    return found.take(suppress(found.corners, found.classes, max_overlap, MAX_DETECTIONS))


def shapes(
    found: Candidates, output: DetectorOutput, placement: Placement
) -> Iterator[tuple[int, dict[str, Array]]]:
    """Each object's index, with its `box` and any `outline` or `keypoints`."""
    boxes = placement.to_source(found.corners).round(1)
    for index, (corners, extras) in enumerate(zip(found.corners, found.extras, strict=True)):
        shape = {"box": boxes[index]}
        if output.prototypes is not None:
            points = outline(output.prototypes, extras, corners, output.input_size)
            if not len(points):
                # Ultralytics drops an object whose mask is empty, too.
                continue
            shape["outline"] = placement.to_source(points).round(1)
        elif output.form.keypoint_shape:
            shape["keypoints"] = _keypoints(extras.reshape(output.form.keypoint_shape), placement)
        elif output.form.oriented:
            points = _turned(corners, extras[-1])
            shape["box"] = placement.to_source(np.r_[points.min(0), points.max(0)]).round(1)
            # Cut off at the picture's edges, it would no longer be a rectangle.
            shape["outline"] = placement.to_source(points, clip=False).round(1)
        yield index, shape


def _keypoints(points: Array, placement: Placement) -> Array:
    """x, y and score. A model that does not score its keypoints is taken to be sure of them."""
    scores = points[:, 2].astype(float) if points.shape[1] == 3 else np.ones(len(points))
    return np.column_stack([placement.to_source(points[:, :2]).round(1), scores.round(4)])


def _turned(corners: Array, angle: float) -> Array:
    """The four corners of a box that is turned clockwise about its centre."""
    centre, half = (corners[:2] + corners[2:]) / 2, (corners[2:] - corners[:2]) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    offsets = half * np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)])
    return np.asarray(centre + offsets @ np.array([(cos, sin), (-sin, cos)]))
