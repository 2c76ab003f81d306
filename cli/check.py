from pathlib import Path

import click

from placerd.cli.parts.options import config_option, json_option, print_json


@click.command()
@config_option
@json_option
def check(config_path: Path | None, as_json: bool) -> None:
    """Validate the config and the files that it names."""
    from placerd.daemon.config.config import DEFAULT_CONFIG_PATH
    from placerd.daemon.config.file import load_config, masked
    from placerd.daemon.config.secrets import read_key

    config = load_config(config_path, check_files=True)
    if as_json:
        print_json(masked(config))
        return

    path = config_path or DEFAULT_CONFIG_PATH
    click.echo(f"{path} is valid." if path.exists() else f"There is no {path}; defaults apply.")
    job = f"runs {config.pipeline.model}" if config.pipeline.model else "has no model"
    if not config.mqtt.host:
        company = "works alone, since mqtt.host is not set"
    elif read_key(config) is None:
        company = "shares no work, since cluster.key_file is not set"
    else:
        company = f"joins the cluster {config.cluster.name} through {config.mqtt.host}"
    click.echo(f"The node {config.node.id} {job}. It {company}.")
