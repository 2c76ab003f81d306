"""The objects that a detector found, with their shapes in the picture's own pixels."""

from collections.abc import Iterator
from typing import Any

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
    found = read_candidates(output, layout, min_score, MAX_CANDIDATES)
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
) -> Iterator[dict[str, Any] | None]:
    """Each object's `box`, and any `outline` or `keypoints`. None for one whose mask is empty."""
    boxes = placement.to_source(found.corners).round(1).tolist()
    if output.prototypes is not None:
        for box, corners, weights in zip(boxes, found.corners, found.extras, strict=True):
            points = outline(output.prototypes, weights, corners, output.input_size)
            points = placement.to_source(points).round(1)
            # Ultralytics drops such an object too.
            yield {"box": box, "outline": points.tolist()} if len(points) else None
    elif shape := output.form.keypoint_shape:
        poses = _keypoints(found.extras.reshape(-1, *shape), placement).tolist()
        yield from ({"box": box, "keypoints": pose} for box, pose in zip(boxes, poses, strict=True))
    elif output.form.oriented:
        for points in map(_turned, found.corners.astype(float), found.extras[:, -1]):
            upright = placement.to_source(np.r_[points.min(0), points.max(0)])
            # Cut off at the picture's edges, it would no longer be a rectangle.
            turned = placement.to_source(points, clip=False)
            yield {"box": upright.round(1).tolist(), "outline": turned.round(1).tolist()}
    else:
        yield from ({"box": box} for box in boxes)


def _keypoints(poses: Array, placement: Placement) -> Array:
    """x, y and score. A model that does not score its keypoints is taken to be sure of them."""
    points = np.ones((*poses.shape[:2], 3))
    points[..., :2] = placement.to_source(poses[..., :2]).round(1)
    if poses.shape[2] == 3:
        points[..., 2] = poses[..., 2].astype(float).round(4)
    return points


def _turned(corners: Array, angle: float) -> Array:
    """The four corners of a box that is turned clockwise about its centre."""
    centre, half = (corners[:2] + corners[2:]) / 2, (corners[2:] - corners[:2]) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    offsets = half * np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)])
    return np.asarray(centre + offsets @ np.array([(cos, sin), (-sin, cos)]))
