"""placerd ctl"""

import json
from pathlib import Path
from typing import Any

import click

from placerd.cli.parts.options import config_option, control_socket_path, json_option, print_json
from placerd.core.errors import PlacerdError
from placerd.core.names import EVERY_NODE


@click.command()
@config_option
@click.option("--node", metavar="ID", help="Send it over MQTT to this node, or to `all`.")
@json_option
@click.argument("command")
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
def ctl(
    config_path: Path | None,
    node: str | None,
    as_json: bool,
    command: str,
    arguments: tuple[str, ...],
) -> None:
    """Send a command to a running daemon.

    COMMAND is status, pause, resume, pin, unpin, set, unset, stop, start, reload,
    save_checkpoint or observe.

    \b
    placerd ctl pin split=3 frequency_mhz=1200 duration_s=600
    placerd ctl --node all set temperature_limit_c=65
    placerd ctl set max_power_w=4 persist=true
    placerd ctl unset max_power_w
    """
    keys = [word for word in arguments if "=" not in word and command.lower() == "unset"]
    fields = dict(_field(word) for word in arguments if word not in keys) | {"command": command}
    if keys:
        fields["key"] = keys
    replies = _send(config_path, node, fields)
    if as_json:
        print_json(replies if node == EVERY_NODE else next(iter(replies.values())))
    elif results := {
        name: reply.get("result") for name, reply in replies.items() if reply.get("ok")
    }:
        print_json(results if node == EVERY_NODE else next(iter(results.values())))
    errors = [
        f"{name}: {reply.get('error')}" if node else str(reply.get("error"))
        for name, reply in replies.items()
        if not reply.get("ok")
    ]
    if errors:
        raise PlacerdError("\n".join(errors))


def _send(
    config_path: Path | None, node: str | None, fields: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    if node is None:
        from placerd.daemon.commands.control_socket import request

        return {"": request(control_socket_path(config_path), fields)}

    from placerd.admin.remote import send_command
    from placerd.daemon.config.file import load_config

    return send_command(load_config(config_path), node, fields)


def _field(argument: str) -> tuple[str, Any]:
    """A value is JSON if it reads as JSON, and otherwise text."""
    key, equals, text = argument.partition("=")
    if not key or not equals:
        raise click.UsageError(f"expected KEY=VALUE, not {argument!r}")
    try:
        return key, json.loads(text, parse_constant=str)
    except ValueError:
        return key, text
