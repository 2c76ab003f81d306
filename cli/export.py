"""`placerd export`"""

from pathlib import Path

import click

from placerd.cli.parts.options import needs_extra, onnx_output_option, parse_shape


@click.command()
@click.argument("spec")
@onnx_output_option
@click.option(
    "--input-shape",
    type=parse_shape,
    metavar="SHAPE",
    help="Such as 1,3,224,224.  [default: the model's]",
)
@click.option("--untrained", is_flag=True, help="Seeded random weights; nothing is downloaded.")
def export(spec: str, output: Path, input_shape: tuple[int, ...] | None, untrained: bool) -> None:
    """Convert a PyTorch model to ONNX.

    SPEC is torchvision:NAME, timm:NAME or file.py:function. The function returns a module, or a
    module and its example inputs.
    """
    with needs_extra("export"):
        from placerd.pipeline.model.export import export_onnx, load_recipe

        recipe = load_recipe(spec, shape=input_shape, pretrained=not untrained)
    export_onnx(recipe, output)
    click.echo(f"Wrote {output}. In ONNX Runtime it gives the same outputs as in PyTorch.")
