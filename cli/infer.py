"""`placerd infer`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import config_option, json_option, print_json
from placerd.core.errors import ConfigError, PlacerdError
from placerd.core.names import pick_model
from placerd.support.logs import printable

if TYPE_CHECKING:
    from placerd.daemon.config.config import Config
    from placerd.pipeline.client import Client
    from placerd.pipeline.protocol.source_messages import SourceResult


@click.command()
@config_option
@click.option(
    "--model",
    metavar="NAME",
    help="One of the config's models.  [default: `default`, or the only one]",
)
@click.option(
    "--draw",
    "drawings",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Save a copy of each picture there, marked with what was found.",
)
@json_option
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PICTURE..."
)
def infer(
    config_path: Path | None,
    model: str | None,
    drawings: Path | None,
    as_json: bool,
    paths: tuple[Path, ...],
) -> None:
    """Run pictures, or folders of them, through the running node."""
    from placerd.cli.parts.drawing import Drawings
    from placerd.daemon.config.file import salvage_config
    from placerd.pipeline.client import Client

    if config_path and not config_path.is_file():
        raise ConfigError(f"there is no file {config_path}")
    config = salvage_config(config_path)
    folder = drawings and Drawings(drawings, originals=paths)
    results = []
    with Client(config.node.frame_socket, model=model) as client:
        _check_task(client.describe()["settings"]["task"], config)
        for result, file in _results(client, paths):
            results.append(result)
            lines = _lines(result)
            if folder and result.error is None:
                lines.append(f"  drawn in {folder.save(str(result.name), file, result.result)}")
            if not as_json:
                click.echo("\n".join(map(printable, lines)))
    if as_json:
        print_json({"results": results})
    if failed := sum(result.error is not None for result in results):
        raise PlacerdError(f"no result for {failed} of the {len(results)} pictures")


def _check_task(task: str | None, config: "Config") -> None:
    """This command may run as root, so it runs no code on the worker's word alone."""
    from placerd.daemon.config.models import models_of
    from placerd.pipeline.tasks import BUILT_IN_TASKS

    if task not in (None, *BUILT_IN_TASKS, *(m.source.task for m in models_of(config).values())):
        raise PlacerdError(
            f"the node runs the task {task}, which this config does not name; "
            "give the node's own config with -c, or restart the node"
        )


def _results(client: "Client", paths: tuple[Path, ...]) -> Iterator[tuple["SourceResult", bytes]]:
    """Each picture's result, as a source would publish it, and its file."""
    from msgspec.structs import replace

    from placerd.pipeline.client_errors import FrameTimeoutError
    from placerd.pipeline.protocol.source_messages import SourceResult
    from placerd.pipeline.results import ResultReader
    from placerd.pipeline.source.folder import picture_frames

    reader, model = ResultReader(client), pick_model(client.models(), client.model)
    frames = (frame for path in paths for frame in picture_frames(path))
    for number, frame in enumerate(frames):
        blank = SourceResult(
            source="infer", model=model, frame=number, name=frame.name, time=frame.time
        )
        try:
            content = frame.load().for_model(reader.input_size, reader.description.preprocessing)
            found = reader.read(client.infer(content.pixels), name=frame.name, size=content.size)
        except FrameTimeoutError:
            raise  # Every other picture would wait as long.
        except PlacerdError as error:
            yield replace(blank, error=str(error)), b""
        else:
            yield replace(blank, result=found), bytes(content.pixels)


def _lines(result: "SourceResult") -> list[str]:
    import msgspec

    from placerd.cli.parts.drawing import findings_in

    if result.error is not None:
        return [f"{result.name}: {result.error}"]
    findings = findings_in(result.result)
    if findings is None:
        return [f"{result.name}: {msgspec.json.encode(result.result).decode()}"]
    lines = [f"{result.name}:" if findings else f"{result.name}: nothing found"]
    for finding in findings:
        box = (
            " from ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*finding.box) if finding.box else ""
        )
        lines.append(f"  {finding.score:.2f} {finding.label}{box}")
    return lines
