"""Names of nodes, clusters, models and policies, which stay plain text in topics and labels."""

import re
from collections.abc import Collection

from placerd.core.errors import PlacerdError

NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z"
EVERY_NODE = "all"
DEFAULT_NAME = "default"
"""Of the model in `pipeline.model`, and of the source in `source`."""
BUILT_IN_POLICIES = ("dqn", "planner", "local", "fixed", "deal", "random")


class UnknownModelError(PlacerdError):
    """A name, or the lack of one, picks none of the node's models."""


def is_node_name(text: str) -> bool:
    return re.match(NAME_PATTERN, text) is not None and text != EVERY_NODE


def main_model(names: Collection[str]) -> str | None:
    """The model that fields without a model's name describe: `default`, or the first."""
    return DEFAULT_NAME if DEFAULT_NAME in names else next(iter(names), None)


def pick_model(names: Collection[str], name: str | None) -> str:
    """The model that `name` means. No name means `default`, or the only model."""
    if not names:
        raise UnknownModelError("this node has no model; set pipeline.model in its config")
    if name is None and (len(names) == 1 or DEFAULT_NAME in names):
        return main_model(names) or DEFAULT_NAME
    if name is not None and name in names:
        return name
    fault = "there are several models" if name is None else f"there is no model {name[:80]!r}"
    raise UnknownModelError(f"{fault}; set `model` to one of: {', '.join(names)}")
