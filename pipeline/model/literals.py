"""Reads JSON and Python literals that strangers wrote. Nothing in them is ever run."""

import ast
import itertools
import json
import re

# The names of ImageNet-21k take 600 kB and 44,000 commas and colons.
MAX_CHARACTERS = 4 << 20
MAX_TOKENS = 200_000
MAX_DEPTH = 8

# The closing quote is optional, so that a text full of opening ones is scanned only once.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\w+|\S""", re.DOTALL)
_DEPTH_CHANGES = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def parse_literal(text: str) -> object:
    """The value that the text spells, or a `ValueError`."""
    _check_size(text)
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return ast.literal_eval(text.strip())
    except (
        ValueError,
        SyntaxError,
        TypeError,
        OverflowError,
        MemoryError,
        RecursionError,
    ) as error:
        raise ValueError("it is neither JSON nor a Python literal") from error


def _check_size(text: str) -> None:
    """Python's parser takes several hundred bytes of memory for each token."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError("it is too long")
    tokens = [token[0] for token in itertools.islice(_TOKEN.finditer(text), MAX_TOKENS + 1)]
    if len(tokens) > MAX_TOKENS:
        raise ValueError("it is too long")
    depths = itertools.accumulate(_DEPTH_CHANGES.get(token, 0) for token in tokens)
    if max(depths, default=0) > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
