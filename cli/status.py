"""placerd status"""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from placerd.cli.parts.options import config_option, control_socket_path, json_option, print_json
from placerd.core.errors import PlacerdError

if TYPE_CHECKING:
    from rich.console import RenderableType

WATCH_PERIOD_S = 1.0


@click.command()
@config_option
@click.option("--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@json_option
def status(config_path: Path | None, watch: bool, as_json: bool) -> None:
    """Show the running node, its peers, and why it chose its plan."""
    if watch and as_json:
        raise click.UsageError("--json prints one document, so it does not go with --watch")
    socket_path = control_socket_path(config_path)
    if as_json:
        print_json(_fetch(socket_path))
    elif watch:
        _watch(socket_path)
    else:
        from rich.console import Console

        Console().print(_view(socket_path))


def _fetch(socket_path: Path) -> Any:
    from placerd.daemon.commands.control_socket import request

    return request(socket_path, {"command": "status"})["result"]


def _view(socket_path: Path) -> "RenderableType":
    import msgspec

    from placerd.cli.parts.status_view import render
    from placerd.daemon.status.status import Status

    return render(msgspec.convert(_fetch(socket_path), Status))


def _watch(socket_path: Path) -> None:
    from rich.live import Live
    from rich.text import Text

    with contextlib.suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        while True:
            try:
                live.update(_view(socket_path), refresh=True)
            except PlacerdError as error:  # It may be restarting.
                live.update(Text(str(error)), refresh=True)
            time.sleep(WATCH_PERIOD_S)
