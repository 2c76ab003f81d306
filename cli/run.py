"""placerd run"""

from pathlib import Path

import click

from placerd.cli.parts.options import config_option


@click.command()
@config_option
@click.option("--dry-run", is_flag=True, help="Decide and report, but write no clock.")
def run(config_path: Path | None, dry_run: bool) -> None:
    """Run the daemon."""
    from placerd.daemon.service import serve

    serve(config_path, dry_run=dry_run)
