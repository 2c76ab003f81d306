from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--node-id", metavar="ID", help="This node's name.  [default: the hostname]")
@click.option("--broker", metavar="HOST[:PORT]", help="The MQTT broker, to join a cluster.")
@click.option("--mqtt-username", metavar="NAME", help="The login at the broker.")
@click.option("--mqtt-password-file", type=_FILE, help="Holds that login's password.")
@click.option("--key-file", type=_FILE, help="The cluster's key.  [default: a new one]")
@click.option("--model", type=_FILE, help="An ONNX model for this node to run.")
@click.option("--camera", is_flag=True, help="Let the service open the video devices.")
@click.option("--no-start", is_flag=True, help="Enable the service, but do not start it now.")
def install(no_start: bool, **choices: Any) -> None:
    """Install or upgrade the systemd service.

    Files are copied to where the service can read them. Run again, it keeps the config, the key
    and what was learned, and changes only what its options name. If the service then does not
    become ready, all is put back as it was.
    """
    from placerd.admin import install as service
    from placerd.admin.install_files import BadChoiceError, Choices

    try:
        service.install(Choices(**choices), start=not no_start)
    except BadChoiceError as error:
        raise click.UsageError(str(error)) from None
