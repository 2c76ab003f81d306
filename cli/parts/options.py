"""What several subcommands share."""

import contextlib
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
