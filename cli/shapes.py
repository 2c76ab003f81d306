"""Tensor shapes on the command line."""

import re

import click


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `1,3,224,224`, `1x3x224x224` or `[1, 3, 224, 224]`."""
    sizes = re.split(r"\s*[,x×]\s*", text.strip("[]() "))
    if not all(re.fullmatch("[1-9][0-9]{0,8}", size) for size in sizes):
        raise click.BadParameter(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(map(int, sizes))
