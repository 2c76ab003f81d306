"""The head's camera: two photographs, shown in turn, so that the page has something to see.

They come from scikit-image's sample data. The cat is by Stéfan van der Walt and the coffee by
Rachel Michetti, both CC0.
"""

import contextlib
import json
from pathlib import Path

from placerd.demo.resnet import WeightsUnavailableError, fetch

PHOTOGRAPHS = Path(__file__).with_name("photographs")
# Slow enough to read each result, and to take next to nothing from the story's frames.
FPS = 0.5
# The weights' own repository does not name ImageNet's classes.
NAMES_REPOSITORY, NAMES_FILE = "microsoft/resnet-50", "config.json"


def camera_config(images: Path | None) -> dict[str, object]:
    """An entry of the config's `sources`."""
    return {"uri": str((images or PHOTOGRAPHS).resolve()), "loop": True, "max_fps": FPS}


def write_imagenet_labels(path: Path) -> Path | None:
    """None if they cannot be had. Results then give the classes' numbers."""
    with contextlib.suppress(WeightsUnavailableError):
        names = json.loads(fetch(NAMES_REPOSITORY, NAMES_FILE).read_bytes())["id2label"]
        shortened = (names[str(number)].partition(",")[0] for number in range(len(names)))
        path.write_text("\n".join(shortened), encoding="utf-8")
        return path
    return None
