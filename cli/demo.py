from pathlib import Path

import click

from placerd.cli.parts.options import json_option, needs_extra, print_json


@click.command()
@click.option(
    "--seconds",
    type=click.IntRange(1, 86_400),
    default=90,
    show_default=True,
    metavar="N",
    help="The length of the story.",
)
@click.option(
    "--model",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An ONNX model to run instead of ResNet-18.",
)
@click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A folder of pictures to use instead of made-up frames.",
)
@click.option(
    "--metrics-port",
    type=click.IntRange(1, 65_534),
    metavar="PORT",
    help="Serve the head's /metrics on this port of 127.0.0.1, and the peer's on the next.",
)
@json_option
def demo(
    seconds: int, model: Path | None, images: Path | None, metrics_port: int | None, as_json: bool
) -> None:
    """Watch virtual Pis cope with a fading link, a failing fan and a burst."""
    from rich.console import Console

    from placerd.core.errors import PlacerdError

    with needs_extra("demo"):
        from placerd.demo.play import Options, play
        from placerd.demo.summary import render
        from placerd.demo.view import screen_on

        console = Console(stderr=as_json, highlight=False)
        options = Options(seconds=seconds, model=model, images=images, metrics_port=metrics_port)
        summary = play(options, say=console.out, screen=screen_on(console))
    if as_json:
        print_json(summary)
    else:
        console.print(render(summary))
    if summary.failure:
        raise PlacerdError(summary.failure)
