from pathlib import Path

import click

from placerd.cli.parts.options import config_option


@click.command()
@config_option
def restore(config_path: Path | None) -> None:
    """Put the clocks back after a crash."""
    from placerd.controllers.clocks import limits
    from placerd.core.errors import ConfigError
    from placerd.daemon.config.file import salvage_config

    # A mistake in the config, made since the daemon started, must not keep the clocks down.
    config = salvage_config(config_path)
    restored = limits.restore(config.hardware.root, config.node.runtime_dir)
    for name, found in restored.items():
        click.echo(f"{name}: back at {found.floor_khz / 1000:g}–{found.ceiling_khz / 1000:g} MHz")
    if not restored:
        if config_path and not config_path.is_file():
            raise ConfigError(f"there is no file {config_path}, so nothing was restored")
        click.echo(f"Nothing to restore: no limits are saved in {config.node.runtime_dir}.")
