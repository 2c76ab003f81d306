"""`placerd evaluate`."""

import contextlib
import os
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import config_option, json_option, print_json

if TYPE_CHECKING:
    from placerd.core.observation import Objective
    from placerd.simulation.evaluation.evaluation import EvaluationSettings
    from placerd.simulation.evaluation.report import EvaluationReport
    from placerd.simulation.evaluation.scores import ScoredRun

_PATH = click.Path(path_type=Path)
MAX_LOAD_PEAK_RATIO = 100
# A shorter one would pass between two looks at the daemon.
MIN_LIVE_PERIOD_S = 0.25


@click.command()
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME",
    help="dqn, planner, foresight, local, fixed, deal, random, static, untrained, dvfs-only, "
    "split-only, file.py:Class or, with --live, as-found. May be repeated.  "
    "[default: every built-in one]",
)
@click.option(
    "--objective",
    "objectives",
    multiple=True,
    type=click.Choice(["throughput", "latency", "energy"]),
    help="May be repeated.  [default: all three]",
)
@click.option(
    "--checkpoint",
    type=_PATH,
    help="A file, a folder of them, or `last` for the newest in ./checkpoints.  "
    "[default: the shipped weights]",
)
@click.option("--traces", type=_PATH, metavar="CSV", help="Links to replay: trace, time_s, mbps.")
@click.option("--table", type=_PATH, metavar="CSV", help="Models to run, as ParetoPipe times them.")
@click.option(
    "--load",
    type=_PATH,
    metavar="CSV",
    help="A load to replay: time_s, fps. `held-out` takes six built-in bursty ones.",
)
@click.option(
    "--load-peak",
    "load_peak_ratio",
    type=float,
    metavar="R",
    help="Scale the load so that its 99th-percentile second is R times what a cool head does "
    "alone.  [default: 1.5; with --live, a file keeps its own rates]",
)
@click.option(
    "--reward",
    metavar="FILE.py:FUNCTION",
    help="Also score each period with this function of an observation.",
)
@click.option("--check", is_flag=True, help="Exit with 1 if the DQN misses one of its claims.")
@click.option("--seeds", type=click.IntRange(1, 1000), default=3, show_default=True)
@click.option(
    "--seconds",
    type=click.IntRange(1, 86_400),
    default=180,
    show_default=True,
    help="The length of each run. With --live, of all of a policy's turns.",
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Processes.  [default: one per CPU]")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="evaluation",
    show_default=True,
    help="The folder for the report, the plots and the records.",
)
@click.option("--live", is_flag=True, help="Let the policies take turns on the running cluster.")
@click.option("--model", metavar="NAME", help="With --live, which of the node's models.")
@config_option
@json_option
def evaluate(
    policies: tuple[str, ...],
    objectives: tuple["Objective", ...],
    checkpoint: Path | None,
    traces: Path | None,
    table: Path | None,
    load: Path | None,
    load_peak_ratio: float | None,
    reward: str | None,
    check: bool,
    seeds: int,
    seconds: int,
    jobs: int | None,
    output: Path,
    live: bool,
    model: str | None,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Compare policies on scenarios that training never saw."""
    from placerd.agents.own_reward import load_reward
    from placerd.simulation.evaluation.evaluation import (
        POLICIES,
        EvaluationSettings,
        evaluate_simulated,
        find_checkpoints,
    )
    from placerd.simulation.evaluation.live_summary import AS_FOUND, LIVE_POLICIES
    from placerd.simulation.evaluation.report import make_report, write_report
    from placerd.simulation.scenarios import OBJECTIVES

    if live and (traces or table or objectives):
        raise click.UsageError("--live takes the links, the model and the objective as they are")
    if not live and (model or AS_FOUND in policies):
        raise click.UsageError(f"--model and --policy {AS_FOUND} go with --live")
    if load_peak_ratio is not None and not (load and 0 < load_peak_ratio <= MAX_LOAD_PEAK_RATIO):
        raise click.UsageError(
            f"--load-peak goes with --load, and must be above 0 and at most {MAX_LOAD_PEAK_RATIO}"
        )
    if reward:
        load_reward(reward)
    policies = policies or (LIVE_POLICIES if live else POLICIES)
    deciding = [policy for policy in policies if policy != AS_FOUND]
    settings = EvaluationSettings(
        policies=policies,
        objectives=() if live else tuple(dict.fromkeys(objectives or OBJECTIVES)),
        seeds=1 if live else seeds,
        duration_s=seconds,
        checkpoints=find_checkpoints(checkpoint, deciding) if checkpoint else (),
        traces=traces,
        table=table,
        load=load,
        load_peak_ratio=load_peak_ratio,
        reward=reward,
    )
    if check:
        _require_claims(settings)
    # Before the work, so that a folder that cannot be made costs no time.
    output.mkdir(parents=True, exist_ok=True)
    with _progress() as show:
        if live:
            trials, summary = _run_live(settings, config_path, model, show)
        else:
            jobs = jobs or len(os.sched_getaffinity(0))
            trials, summary = evaluate_simulated(settings, jobs=jobs, on_progress=show), None
    report = make_report(trials, settings, "live" if live else "simulated", summary)
    if as_json:
        print_json(report)
    else:
        _print_tables(report)
    write_report(output, report, trials)
    click.echo(f"The report is {output / 'report.md'}", err=True)
    if check:
        _fail_on_missed_claims(report)


def _require_claims(settings: "EvaluationSettings") -> None:
    """A check of nothing would always pass."""
    from placerd.simulation.evaluation.claims import claims_for

    claims = claims_for(under_load=bool(settings.load))
    rivals = dict.fromkeys(c.rival for c in claims if c.objective in settings.objectives)
    if not rivals:
        raise click.UsageError("--check is for simulated runs, because only those are paired")
    if "dqn" not in settings.policies or rivals.keys().isdisjoint(settings.policies):
        raise click.UsageError(f"--check needs the policy dqn and one of {', '.join(rivals)}")
    if len(settings.checkpoints) > 1:
        raise click.UsageError("--check takes one checkpoint")


def _fail_on_missed_claims(report: "EvaluationReport") -> None:
    from placerd.core.errors import PlacerdError
    from placerd.simulation.evaluation.report import measure_name

    missed = [
        f"\n  for {claim.objective}, {measure_name(claim)} is {claim.ratio} of {claim.rival}'s; "
        f"it needs {claim.needs}"
        for claim in report.claims
        if claim.holds is False
    ]
    if missed:
        raise PlacerdError(f"the DQN missed {len(missed)} of its claims:{''.join(missed)}")


def _run_live(
    settings: "EvaluationSettings",
    config_path: Path | None,
    model: str | None,
    on_progress: Callable[[int, int], None],
) -> tuple[list["ScoredRun"], str]:
    from placerd.daemon.config.file import salvage_config
    from placerd.simulation.evaluation.live_rounds import LiveNode, evaluate_live

    config = salvage_config(config_path)
    node = LiveNode(
        control_socket=config.node.control_socket,
        frame_socket=config.node.frame_socket,
        period_s=max(config.control.period_s, MIN_LIVE_PERIOD_S),
        model=model,
    )
    return evaluate_live(settings, node, on_progress=on_progress)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Evaluating", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def _print_tables(report: "EvaluationReport") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from placerd.simulation.evaluation.report import tables

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    if report.summary:
        click.echo(textwrap.fill(report.summary, min(console.width, 100)) + "\n")
    for table in tables(report):
        shown = Table(*table.header, title=table.title, title_justify="left", box=box.SIMPLE_HEAD)
        for column in shown.columns[1:]:
            column.justify = "right"
        for row in table.rows:
            shown.add_row(*row)
        console.print(shown)
