"""placerd status"""

import contextlib
import time
from collections.abc import Callable
from functools import partial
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
@click.option("--all", "every_node", is_flag=True, help="One line for each node of the cluster.")
@json_option
def status(config_path: Path | None, watch: bool, every_node: bool, as_json: bool) -> None:
    """Show the running node, its peers, and why it chose its plan."""
    if watch and as_json:
        raise click.UsageError("--json prints one document, so it does not go with --watch")
    fetch = partial(_fetch_all if every_node else _fetch, config_path)

    def view() -> "RenderableType":
        import msgspec

        from placerd.cli.parts import status_view
        from placerd.daemon.status.status import Status

        if every_node:
            return status_view.render_all(fetch())
        return status_view.render(msgspec.convert(fetch(), Status))

    if as_json:
        print_json(fetch())
    elif watch:
        _watch(view)
    else:
        from rich.console import Console

        Console().print(view())


def _fetch(config_path: Path | None) -> Any:
    from placerd.daemon.commands.control_socket import request

    return request(control_socket_path(config_path), {"command": "status"})["result"]


def _fetch_all(config_path: Path | None) -> Any:
    from placerd.admin.remote import node_states
    from placerd.daemon.config.file import load_config

    config = load_config(config_path)
    if config.mqtt.host:
        return node_states(config)
    own = _fetch(config_path)
    return {own["node"]: own | {"online": True}}


def _watch(view: Callable[[], "RenderableType"]) -> None:
    from rich.live import Live
    from rich.text import Text

    with contextlib.suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        while True:
            try:
                live.update(view(), refresh=True)
            except PlacerdError as error:  # It may be restarting.
                live.update(Text(str(error)), refresh=True)
            time.sleep(WATCH_PERIOD_S)
