from pathlib import Path

import click

from placerd.cli.parts.options import config_option, json_option, print_json


@click.command()
@config_option
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where sys/ and proc/ are, instead of hardware.root.",
)
@json_option
def doctor(config_path: Path | None, root: Path | None, as_json: bool) -> None:
    """Show what this board offers, and what to fix."""
    from msgspec.structs import replace

    from placerd.admin.doctor import examine, report_lines
    from placerd.daemon.config.file import load_config
    from placerd.support.logs import printable

    config = load_config(config_path)
    if root:
        config = replace(config, hardware=replace(config.hardware, root=root))
    report = examine(config)
    if as_json:
        print_json(report)
    else:
        click.echo("\n".join(map(printable, report_lines(report))))
