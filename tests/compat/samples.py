"""The files that `release/write_fixtures.py` wrote, and how to compare with them."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).with_name("fixtures")
KEY = b"0123456789abcdef" * 4


def arrays(name):
    with np.load(FIXTURES / name) as file:
        return dict(file)


def losses(old, new, place=""):
    """Each place where JSON `new` lacks or changes something of `old`. It may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return gone + [
            loss for key in kept for loss in losses(old[key], new[key], f"{place}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return losses(dict(enumerate(old)), dict(enumerate(new)), place)
    return [] if old == new else [f"{place} was {old!r} and is {new!r}"]


def outline(document):
    """JSON with only its keys left, and one item of each list, for `losses` to compare."""
    if isinstance(document, dict):
        return {key: outline(value) for key, value in document.items()}
    if isinstance(document, list) and document and isinstance(document[0], dict):
        return {"each": outline(document[0])}
    return {}
