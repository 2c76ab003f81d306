from pathlib import Path

import click

from placerd.cli.parts.options import config_option, json_option, print_json
from placerd.core.errors import ConfigError, PlacerdError


@click.command()
@config_option
@json_option
def check(config_path: Path | None, as_json: bool) -> None:
    """Validate the config and the files that it names."""
    from placerd.daemon.config.config import DEFAULT_CONFIG_PATH
    from placerd.daemon.config.file import load_config, masked
    from placerd.daemon.config.models import models_of
    from placerd.daemon.config.secrets import read_key
    from placerd.daemon.config.sources import sources_of
    from placerd.pipeline.tasks_labels import read_labels
    from placerd.support.uris import ADDRESS_FIX, is_address, read_address

    config = load_config(config_path, check_files=True)
    label_files = {f"models.{name}": keys.get("labels") for name, keys in config.models.items()}
    for section, labels in ({"source": config.source.labels} | label_files).items():
        try:
            if labels:
                read_labels(labels)
        except PlacerdError as error:
            raise ConfigError(f"{section}.labels: {error}") from None
    for name, source in sources_of(config).items():
        if is_address(source.uri) and not read_address(source.uri):
            # Not an error: the node starts all the same, and serves its clients and its peers.
            key = f"sources.{name}.uri" if name in config.sources else "source.uri"
            click.echo(f"Warning: {key} is a mistyped address. {ADDRESS_FIX}", err=True)
    if as_json:
        print_json(masked(config))
        return

    path = config_path or DEFAULT_CONFIG_PATH
    click.echo(f"{path} is valid." if path.exists() else f"There is no {path}; defaults apply.")
    files = [
        f"{model.file} as {name}" if config.models else str(model.file)
        for name, model in models_of(config).items()
    ]
    job = f"runs {', '.join(files)}" if files else "has no model"
    if not config.mqtt.host:
        company = "works alone, since mqtt.host is not set"
    elif read_key(config) is None:
        company = "shares no work, since cluster.key_file is not set"
    else:
        company = f"joins the cluster {config.cluster.name} through {config.mqtt.host}"
    click.echo(f"The node {config.node.id} {job}. It {company}.")
