"""Names of nodes, clusters and policies, which stay plain text in topics, paths and labels."""

import re

NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z"
EVERY_NODE = "all"
BUILT_IN_POLICIES = ("dqn", "planner", "local", "fixed", "deal", "random")


def is_node_name(text: str) -> bool:
    return re.match(NAME_PATTERN, text) is not None and text != EVERY_NODE
