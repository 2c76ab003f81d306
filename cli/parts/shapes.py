"""Tensor shapes on the command line."""

import re

import click


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `1,3,224,224`, `1x3x224x224` or `[1, 3, 224, 224]`."""
    sizes = re.split(r"\s*[,x×]\s*", text.strip("[]() "))
    if not all(re.fullmatch("[1-9][0-9]{0,8}", size) for size in sizes):
        raise click.BadParameter(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(map(int, sizes))


def named_shapes(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    """The callback of an option that is repeated as `NAME=SHAPE`."""
    pairs = [value.rpartition("=") for value in values]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("give the input's name too, as in input=1,3,224,224")
    return {name: parse_shape(sizes) for name, _, sizes in pairs}
