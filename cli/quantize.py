"""`placerd quantize`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import config_option, json_option, onnx_output_option, print_json
from placerd.core.errors import PlacerdError

if TYPE_CHECKING:
    from placerd.daemon.config.config import PipelineConfig, SourceConfig

# With fewer, a copy that gets one answer in twenty wrong may well get none of them wrong.
ENOUGH_CHECK_PICTURES = 60


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--pictures",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="Pictures like those that the model will see; 200 are enough.",
)
@onnx_output_option
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="RATIO",
    help="The least that will do.  [default: 0.95 for a classifier, 0.9 for a detector]",
)
@config_option
@json_option
def quantize(
    model: Path,
    pictures: Path,
    output: Path,
    min_agreement: float | None,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Write an int8 copy of a model, if it is faster here and gives the same answers.

    Pictures are prepared as the model's metadata says, and as the config does if it names MODEL or
    is given with -c.
    """
    import msgspec

    from placerd.pipeline.protocol.description import TaskSettings
    from placerd.pipeline.quantizing import quantize as quantizing

    if output.exists() and output.samefile(model):
        raise click.UsageError("the copy would replace MODEL; give -o another name")
    if not output.parent.is_dir():
        raise PlacerdError(f"there is no folder {output.parent}")
    pipeline, source = _sections(config_path, model)
    # Labels only name the classes, which are compared by number.
    keys = {key: getattr(source, key) for key in TaskSettings.__struct_fields__ if key != "labels"}
    report = quantizing.quantize(
        model,
        pictures,
        output,
        settings=msgspec.convert(keys, TaskSettings),
        input_shapes=pipeline.input_shapes,
        min_agreement_ratio=min_agreement,
    )
    if as_json:
        print_json(report)
    else:
        click.echo(
            f"Speed: {report.speed_ratio:.2f} times the original's, on one thread here.\n"
            f"Agreement ({report.measure}): {report.agreement_ratio:.1%} on "
            f"{report.check_pictures} pictures, after calibrating on "
            f"{report.calibration_pictures} others."
        )
    if not report.written:
        raise PlacerdError(f"nothing was written: {report.reason}")
    click.echo(f"Wrote {output}.", err=as_json)
    if report.check_pictures < ENOUGH_CHECK_PICTURES:
        click.echo("So few pictures can miss a fault. Try again with 200, if you can.", err=True)


def _sections(config_path: Path | None, model: Path) -> tuple["PipelineConfig", "SourceConfig"]:
    """This model's own, or else those of a config that was asked for."""
    from placerd.daemon.config.config import Config
    from placerd.daemon.config.file import load_config, salvage_config
    from placerd.daemon.config.models import models_of

    config = load_config(config_path) if config_path else salvage_config(None)
    for each in models_of(config).values():
        if each.file.resolve() == model.resolve():
            return each.pipeline, each.source
    config = config if config_path else Config()
    return config.pipeline, config.source
