"""Ultralytics' real exports against its own predictions: `make test-ultralytics`."""

import json

import numpy as np
import pytest
from PIL import Image

from placerd.core.plan import Route, Stage
from placerd.pipeline.model.picture_geometry import place
from placerd.pipeline.results import ResultReader
from tests.support.detectors import filled
from tests.support.ultralytics_exports import EXPORTS, FOLDER, MIN_SCORE, exported
from tests.support.workers import follow, lease, workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MAX_ERROR_PIXELS = 2
MAX_SCORE_ERROR = 0.002
MIN_MASK_OVERLAP = 0.9


@pytest.mark.parametrize("name", EXPORTS)
def test_with_no_settings_it_finds_what_ultralytics_does_whole_and_split(name):
    with workers() as start:
        head, peer = start("head", model=exported(name)), start("peer")
        with head.client(timeout_s=1200) as client:
            compare(name, client, "whole")
            lease(head, peer)
            count = len(head.profile.blocks)
            stages = (Stage("head", 0, count // 2), Stage("peer", count // 2, count))
            since = follow(head, [peer], Route(stages))
            compare(name, client, "split")
        head.settle()
        assert head.frames_on("head", since) == head.frames_on("peer", since) == 2


def compare(name, client, how):
    reader = ResultReader(client)
    masks = np.load(FOLDER / f"{name}.npz")
    errors, overlaps = [], []
    for photograph, expected in json.loads((FOLDER / f"{name}.json").read_text()).items():
        path = FOLDER / "photographs" / photograph
        with Image.open(path) as picture:
            size = picture.size
        found = reader.read(client.infer(path.read_bytes()), name=photograph, size=size)
        # Rounding decides on which side of the threshold the weakest findings fall.
        least = MIN_SCORE + MAX_SCORE_ERROR if "box" in expected[0] else 0
        for index, theirs in enumerate(expected):
            if theirs["score"] < least:
                continue
            ours = take_nearest(found, theirs, size)
            assert ours["label"] == theirs["label"]
            assert ours["score"] == pytest.approx(theirs["score"], abs=MAX_SCORE_ERROR)
            errors.append(error_pixels(ours, theirs, size))
            if photograph in masks:
                overlaps.append(overlap(ours["outline"], masks[photograph][index], size))
        assert [ours for ours in found if ours["score"] > least + MAX_SCORE_ERROR] == []
    masked = f", masks overlap by {min(overlaps):.3f} or more" if overlaps else ""
    print(f"{name}, {how}: {len(errors)} findings, within {max(errors):.2f} pixels{masked}")
    assert max(errors) <= MAX_ERROR_PIXELS
    assert min(overlaps, default=1) >= MIN_MASK_OVERLAP


def take_nearest(found, theirs, size):
    """Two findings with nearly the same score may come in either order."""
    alike = [ours for ours in found if ours["class"] == theirs["class"]]
    nearest = min(
        alike,
        key=lambda ours: error_pixels(ours, theirs, size) + abs(ours["score"] - theirs["score"]),
    )
    found.remove(nearest)
    return nearest


def error_pixels(ours, theirs, size):
    errors = [0]
    if "box" in theirs:
        # Ultralytics leaves some kinds of box reaching past the picture.
        errors.append(np.abs(np.clip(theirs["box"], 0, size * 2) - ours["box"]).max())
    if "keypoints" in theirs:
        # Scaled so that a score's limit is that of a position.
        weights = [1, 1, MAX_ERROR_PIXELS / MAX_SCORE_ERROR / 2]
        errors.append((np.abs(np.subtract(theirs["keypoints"], ours["keypoints"])) * weights).max())
    if "corners" in theirs:
        errors.append(np.abs(np.subtract(theirs["corners"], ours["outline"])).max())
    return max(errors)


def overlap(outline, mask, size):
    """Intersection over union. Their mask has the input's size, and covers its padding too."""
    left, top, right, bottom = place(size, mask.shape[::-1], "letterbox").target
    theirs = mask[top:bottom, left:right]
    ours = filled(np.divide(outline, size) * theirs.shape[::-1], theirs.shape)
    union = (ours | theirs).sum()
    return (ours & theirs).sum() / union if union else 1
