"""Node and cluster names, which must stay plain text in topics, paths, labels and terminals."""

import re

NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z"
EVERY_NODE = "all"


def is_node_name(text: str) -> bool:
    return re.match(NAME_PATTERN, text) is not None and text != EVERY_NODE
