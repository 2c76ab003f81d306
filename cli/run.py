"""placerd run"""

from pathlib import Path

import click

from placerd.cli.parts.options import config_option
from placerd.support.signals import Signals


@click.command()
@config_option
@click.option("--dry-run", is_flag=True, help="Decide and report, but write no clock.")
def run(config_path: Path | None, dry_run: bool) -> None:
    """Run the daemon."""
    signals = Signals()  # Before the slow imports, during which a SIGHUP would end the process.
    from placerd.daemon.service import serve

    serve(config_path, signals, dry_run=dry_run)
