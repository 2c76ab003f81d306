"""The user's pictures as a model's inputs: some to calibrate on, and others to check with."""

import hashlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.numpy

from placerd.core.errors import PlacerdError
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.source.folder import Folder, shown_name

log = logging.getLogger(__name__)

MIN_PICTURES = 8
MAX_PICTURES = 1000
# Calibration gains little beyond this, while the check gains from every picture.
MAX_CALIBRATION_PICTURES = 48


class Samples:
    """A folder's pictures in a seeded random order. Copies of one file count once.

    The first are read at once, and wait in `scratch`, since a small board could not hold them.
    """

    def __init__(
        self, pictures: Path, prepare: Callable[[bytes], Tensors], scratch: Path, *, seed: int
    ) -> None:
        self.unreadable_count = 0
        self._later = self._read(Folder(pictures), prepare, seed)
        self._first: list[Path] = []
        for number, inputs in enumerate(
            itertools.islice(self._later, 2 * MAX_CALIBRATION_PICTURES)
        ):
            self._first.append(scratch / f"{number}.safetensors")
            safetensors.numpy.save_file(dict(inputs), self._first[-1])
        if len(self._first) < MIN_PICTURES:
            raise PlacerdError(
                f"{pictures} holds {len(self._first)} different pictures that can be read. "
                f"Give at least {MIN_PICTURES}, and better 200, like those that the model will see"
            )
        self.calibration_count = len(self._first) // 2

    def for_calibration(self) -> Iterator[Tensors]:
        return map(safetensors.numpy.load_file, self._first[: self.calibration_count])

    def for_check(self) -> Iterator[Tensors]:
        """All the others. They can be gone through only once."""
        yield from map(safetensors.numpy.load_file, self._first[self.calibration_count :])
        yield from self._later

    def _read(
        self, folder: Folder, prepare: Callable[[bytes], Tensors], seed: int
    ) -> Iterator[Tensors]:
        names, seen = sorted(folder.names()), set()
        random.Random(seed).shuffle(names)
        for name in names[:MAX_PICTURES]:
            try:
                file = folder.read(name)
                if (digest := hashlib.sha256(file).digest()) not in seen:
                    seen.add(digest)
                    yield prepare(file)
            except PlacerdError as error:
                self.unreadable_count += 1
                log.warning("leaving out %s: %s", shown_name(name), error)
