"""Class names, from the kinds of file that models come with."""

import json
import re
from pathlib import Path

import yaml

from placerd.core.errors import PlacerdError
from placerd.support.text import decode_text

MAX_FILE_BYTES = 16 << 20

_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\s+)(\S.*)")


def read_labels(path: Path) -> dict[int, str]:
    """Names by class number, from text with one a line, JSON or YAML."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is too large to be a list of names")
        text = decode_text(path.read_bytes())
        if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError("it is not text; save it as UTF-8")
        if path.suffix.lower() == ".json":
            labels = _from_document(json.loads(text))
        elif path.suffix.lower() in (".yaml", ".yml"):
            # BaseLoader keeps a class called "no" or "007" as it is written.
            labels = _from_document(yaml.load(text, yaml.BaseLoader))
        else:
            labels = _from_lines(text)
        if not labels:
            raise ValueError("it holds no names")
    except OSError as error:
        raise PlacerdError(f"cannot read the labels in {path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PlacerdError(f"cannot read the labels in {path}: {error}") from error
    return labels


def _from_lines(text: str) -> dict[int, str]:
    """A line's place is its class, unless every line starts with a number of its own."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    labels = {int(match[1]): match[2] for match in numbered}
    # Speed signs ("30 km/h") also start with numbers, but not from 0.
    if len(labels) == len(lines) and min(labels, default=0) <= 1:
        return labels
    return dict(enumerate(lines))


def _from_document(document: object) -> dict[int, str]:
    if isinstance(document, dict):
        # Hugging Face's config.json, and Ultralytics' data.yaml.
        document = document.get("id2label", document.get("names", document))
    if isinstance(document, list):
        document = dict(enumerate(document))
    if not isinstance(document, dict) or not all(str(key).isdecimal() for key in document):
        raise ValueError("expected a list of names, or names by class number")
    # Keras's imagenet_class_index.json has [synset, name].
    return {
        int(key): str(name[-1] if isinstance(name, list) and name else name)
        for key, name in document.items()
    }
