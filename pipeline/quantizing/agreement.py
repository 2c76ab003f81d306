"""How often two models give the same answer: a classifier's best class, or a detector's objects."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from placerd.core.errors import PlacerdError
from placerd.pipeline.decoding.scores import count_classes, probabilities
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.result_decoder import ResultDecoder

# Two boxes or outlines are one object's if they share this much of the area that either covers.
MIN_OVERLAP = 0.5
# On average, as a share of the box's diagonal.
MAX_KEYPOINT_ERROR = 0.05

Found = dict[str, Any]


class Agreement(ABC):
    """Add the outputs of the original and of its copy for each picture, then read the ratio."""

    measure: str
    usual_minimum: float

    def __init__(self, decoder: ResultDecoder) -> None:
        self._decoder = decoder
        self.picture_count = 0

    def add(self, original: Tensors, copy: Tensors) -> None:
        self.picture_count += 1
        with np.errstate(all="ignore"):
            self._add(original, copy)

    @abstractmethod
    def _add(self, original: Tensors, copy: Tensors) -> None: ...

    @abstractmethod
    def ratio(self) -> float:
        """As counted on these pictures."""

    def expected_ratio(self) -> float:
        """A guess at the ratio on other pictures like these."""
        return self.ratio()


class BestClass(Agreement):
    measure = "top-1"
    usual_minimum = 0.95

    def __init__(self, decoder: ResultDecoder) -> None:
        super().__init__(decoder)
        self._leads: list[tuple[float, float]] = []
        """How far the original's best class is ahead of any other, in the original and the copy."""

    def _add(self, original: Tensors, copy: Tensors) -> None:
        before, after = self._log_scores(original), self._log_scores(copy)
        best = before.argmax()
        first, second = (scores[best] - np.delete(scores, best).max() for scores in (before, after))
        self._leads.append((first, second))

    def ratio(self) -> float:
        before, after = np.transpose(self._leads)
        return float(np.mean((after > 0) | (after == before)))

    def expected_ratio(self) -> float:
        """Near ties are too rare to count, so each picture's error is tried on every lead."""
        before, after = np.transpose(self._leads)
        # How small the very smallest leads are is luck, so the lowest quarter is spread evenly.
        leads, count = np.sort(before), len(before) // 4
        leads[:count] = leads[count] * (np.arange(count) + 0.5) / max(count, 1)
        # An error is as likely to widen a lead as to narrow it.
        overturned = np.mean(np.abs(after - before)[:, None] > leads) / 2
        return min(1 - float(overturned), self.ratio() + 1 / len(before))

    def _log_scores(self, outputs: Tensors) -> Array:
        output = next(iter(outputs.values()))
        count = count_classes(output)
        scores = probabilities(output, self._decoder.description.output_format)
        # A lone score is the probability of one class of two.
        scores = np.append(scores, 1 - scores) if count == 1 else scores
        return np.asarray(np.log(scores.clip(min=1e-300)))


class MatchedBoxes(Agreement):
    """The share of both models' objects that have a partner in the other's."""

    measure = "matched boxes"
    # Lower than a classifier's, since any object near `min_score` comes and goes.
    usual_minimum = 0.9

    def __init__(self, decoder: ResultDecoder) -> None:
        super().__init__(decoder)
        self._matched = self._total = self._originals = 0

    def _add(self, original: Tensors, copy: Tensors) -> None:
        wanted, unmatched = self._objects(original), self._objects(copy)
        self._originals += len(wanted)
        self._total += len(wanted) + len(unmatched)
        for first in wanted:
            if partners := [second for second in unmatched if self._is_same(first, second)]:
                unmatched.remove(max(partners, key=lambda second: _box_overlap(first, second)))
                self._matched += 2

    def ratio(self) -> float:
        if not self._originals:
            raise PlacerdError(
                "the model finds nothing in these pictures, so nothing can be compared; "
                "give pictures of what it detects"
            )
        return self._matched / self._total

    def _objects(self, outputs: Tensors) -> list[Found]:
        """In the input's own pixels."""
        return list(self._decoder.read(outputs, name=None, size=self._decoder.input_size))

    def _is_same(self, first: Found, second: Found) -> bool:
        if first["class"] != second["class"] or _box_overlap(first, second) < MIN_OVERLAP:
            return False
        if "keypoints" in first:
            errors = np.hypot(*np.subtract(first["keypoints"], second["keypoints"]).T[:2])
            diagonal = np.hypot(*np.subtract(first["box"][2:], first["box"][:2]))
            return bool(errors.mean() <= MAX_KEYPOINT_ERROR * diagonal)
        if "outline" in first:
            one, other = self._filled(first["outline"]), self._filled(second["outline"])
            return bool((one & other).sum() >= MIN_OVERLAP * (one | other).sum())
        return True

    def _filled(self, outline: list[list[float]]) -> Array:
        mask = Image.new("1", self._decoder.input_size)
        ImageDraw.Draw(mask).polygon([(x, y) for x, y in outline], 1)
        return np.asarray(mask)


AGREEMENTS: dict[str, type[Agreement]] = {"classify": BestClass, "yolo": MatchedBoxes}


def _box_overlap(first: Found, second: Found) -> float:
    """Intersection over union."""
    boxes = np.array([first["box"], second["box"]])
    shared = (boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0)).clip(min=0).prod()
    either = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).sum() - shared
    return float(shared / either) if either > 0 else float(first["box"] == second["box"])
