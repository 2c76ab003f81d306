"""The entry point. Subcommands import their libraries when they run, so `--help` is quick."""

import importlib
import os
import sys

import click

from placerd.core.errors import ConfigError, PlacerdError
from placerd.support.logs import journal_prefix, log_to_stderr, printable

# EX_CONFIG in sysexits.h. The unit tells systemd not to restart after it.
EXIT_BAD_CONFIG = 78

SUBCOMMANDS = (
    "run",
    "demo",
    "check",
    "doctor",
    "status",
    "ctl",
    "infer",
    "record",
    "restore",
    "install",
    "uninstall",
    "export",
    "quantize",
    "profile",
    "plan",
    "train",
    "evaluate",
)


class _Subcommands(click.Group):
    """Finds each subcommand as the function of that name in the module of that name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module = importlib.import_module(f"placerd.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="placerd")
def placerd() -> None:
    """Run a neural network across small Linux boards: fast, cool and frugal."""
    log_to_stderr()


def main() -> None:
    # ONNX Runtime's wheels otherwise store a device id and report usage. Children inherit this.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        placerd(prog_name="placerd")
    except (PlacerdError, OSError) as error:
        hint = "; try sudo" if isinstance(error, PermissionError) else ""
        for line in f"placerd: {error}{hint}".splitlines():
            click.echo(journal_prefix("ERROR") + printable(line), err=True)
        sys.exit(EXIT_BAD_CONFIG if isinstance(error, ConfigError) else 1)
