"""What several subcommands share."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from placerd.core.errors import ConfigError, PlacerdError

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    default=None,
    metavar="FILE",
    help="The config file.  [default: /etc/placerd/config.yaml]",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

onnx_output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The ONNX file to write.",
)


def print_json(document: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(document, enc_hook=str)))


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PlacerdError(
            f"this needs {error.name}, which comes with the extra '{extra}'. "
            f"In placerd's source folder, run: pip install '.[{extra}]'"
        ) from error


def control_socket_path(config_path: Path | None) -> Path:
    """Where the daemon listens. It may be running well on a config that has since been broken."""
    from placerd.daemon.config.file import salvage_config

    if config_path and not config_path.is_file():
        raise ConfigError(f"there is no file {config_path}")
    return salvage_config(config_path).node.control_socket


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
