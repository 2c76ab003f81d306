"""`placerd train`."""

from collections.abc import Iterable
from pathlib import Path

import click

from placerd.cli.parts.options import config_option, json_option, needs_extra, print_json


@click.command()
@click.option("--policy", default="dqn", show_default=True, help="dqn, or file.py:Class.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, file_okay=False),
    default="checkpoints",
    show_default=True,
    metavar="DIR",
    help="Where checkpoints and logs go.",
)
@click.option("--steps", metavar="N", help="Short for --set steps=N.")
@click.option("--seed", metavar="N", help="Short for --set seed=N.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE[,VALUE…]",
    help="Change a setting. Several values make a grid, with one run for each combination.",
)
@click.option("--resume", is_flag=True, help="Go on from the checkpoint in the output folder.")
@click.option(
    "--checkpoint",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Start from this checkpoint.",
)
@click.option(
    "--reward",
    metavar="FILE.py:FUNCTION",
    help="Learn from this function of an observation, in place of the objective's reward.",
)
@click.option("--live", is_flag=True, help="Learn this board's clocks while COMMAND runs.")
@click.option("--runs", type=click.IntRange(min=1), help="With --live: how often.  [default: 1]")
@click.option(
    "--period-s",
    type=click.FloatRange(0.01, 10),
    help="With --live: the time between decisions.  [default: control.period_s]",
)
@config_option
@json_option
@click.argument("command", nargs=-1, metavar="[-- COMMAND…]")
def train(
    policy: str,
    output: Path,
    steps: str | None,
    seed: str | None,
    assignments: tuple[str, ...],
    resume: bool,
    checkpoint: Path | None,
    reward: str | None,
    live: bool,
    runs: int | None,
    period_s: float | None,
    config_path: Path | None,
    as_json: bool,
    command: tuple[str, ...],
) -> None:
    """Train the agent, in the simulator or on this board.

    With no options it rebuilds the shipped weights, as checkpoints/dqn.safetensors.
    """
    from placerd.agents.own_reward import load_reward
    from placerd.agents.training.runs import plan_runs
    from placerd.cli.parts.training import InSimulator, OnBoard, carry_out
    from placerd.core.errors import PlacerdError

    if live and not command:
        raise click.UsageError("--live needs a benchmark: placerd train --live -- COMMAND")
    if not live and (command or runs or period_s or config_path):
        raise click.UsageError("a COMMAND, --runs, --period-s and --config go with --live")
    if resume and checkpoint:
        raise click.UsageError("give --resume or --checkpoint, not both")
    grid = _grid(assignments) | _grid(
        f"{name}={value}" for name, value in (("steps", steps), ("seed", seed)) if value is not None
    )
    try:
        planned = plan_runs(policy, grid, output)
    except PlacerdError as error:
        raise click.UsageError(str(error)) from error

    own = load_reward(reward) if reward else None
    place = OnBoard(config_path, period_s, command, runs or 1, own) if live else InSimulator(own)
    with needs_extra("torch"):
        results = [carry_out(run, policy, place, checkpoint, resume=resume) for run in planned]
    if as_json:
        print_json({"runs": results})
    else:
        click.echo("\n".join(map(str, results)))


def _grid(assignments: Iterable[str]) -> dict[str, list[str]]:
    grid = {}
    for assignment in assignments:
        name, _, values = assignment.partition("=")
        grid[name.strip()] = list(dict.fromkeys(value.strip() for value in values.split(",")))
    return grid
