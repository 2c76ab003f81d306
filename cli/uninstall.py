import click


@click.command()
def uninstall() -> None:
    """Remove the systemd service and put the clocks back.

    The config, the key, the models and what was learned are kept.
    """
    from placerd.admin import install as service

    service.uninstall()
