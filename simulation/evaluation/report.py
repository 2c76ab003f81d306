"""An evaluation for people and for their own analysis: tables, per-step records and plots."""

import csv
import importlib.metadata
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from placerd.core.observation import Objective
from placerd.simulation.evaluation.claims import CheckedClaim, Figure, check_claims
from placerd.simulation.evaluation.evaluation import EvaluationSettings
from placerd.simulation.evaluation.scores import PolicyResult, ScoredRun, results_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# What `EpisodeSummary.merit` is for each objective. More is better in all three.
MERIT_NAMES: dict[Objective, str] = {
    "throughput": "fps",
    "latency": "1/latency",
    "energy": "delivery per watt",
}

FIGURE_NAMES: dict[Figure, str] = {
    "delivered": "frames delivered",
    "watts": "watts",
    "latency_p95": "p95 latency",
}

Source = Literal["simulated", "live"]


class EvaluationReport(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    software: str
    source: Source
    settings: EvaluationSettings
    results: list[PolicyResult]
    claims: list[CheckedClaim]
    summary: str | None = None
    """Of a live run, in plain words."""


class Table(Struct, frozen=True):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def make_report(
    trials: Sequence[ScoredRun],
    settings: EvaluationSettings,
    source: Source,
    summary: str | None = None,
) -> EvaluationReport:
    return EvaluationReport(
        software=importlib.metadata.version("placerd"),
        source=source,
        settings=settings,
        results=results_of(trials),
        summary=summary,
        # The claims are about the held-out scenarios, over several seeds.
        claims=list(check_claims(trials, under_load=bool(settings.load)))
        if source == "simulated"
        else [],
    )


def tables(report: EvaluationReport) -> Iterator[Table]:
    means = ("policy", "fps", "ms", "p95 ms", "W", "delivered", "on target", "s hot", "reward")
    for objective in dict.fromkeys(result.objective for result in report.results):
        header = (*means, f"{MERIT_NAMES[objective]} ÷ planner", "departs")
        rows = [_result_row(result) for result in report.results if result.objective == objective]
        yield Table(f"{objective} ({report.source})", header, rows)
    if report.claims:
        yield _claims_table(report.claims)
        yield _scenarios_table(report.claims)


def write_report(folder: Path, report: EvaluationReport, trials: Sequence[ScoredRun]) -> None:
    document = msgspec.json.format(msgspec.json.encode(report, enc_hook=str))
    (folder / "results.json").write_bytes(document + b"\n")
    with (folder / "steps.csv").open("w", newline="", encoding="utf-8") as file:
        records = _records(trials)
        first = next(records)
        writer = csv.DictWriter(file, first)
        writer.writeheader()
        writer.writerow(first)
        writer.writerows(records)
    sections = [
        "# placerd evaluation",
        *filter(None, [report.summary]),
        "Each objective is judged by one measure, and more is better: frames/s, the inverse of the "
        "latency, or delivery per watt. Delivery is the share of the wanted frames that came, so a "
        "policy can lead in it while it draws more watts. ± is a 95% interval over the seeds.",
        *map(_markdown, tables(report)),
        *(f"![{path.stem}]({path.name})" for path in _plots(folder, trials)),
    ]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _result_row(result: PolicyResult) -> tuple[str, ...]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    return (
        result.policy if result.tuning == "default" else f"{result.policy} ({result.tuning})",
        shown(result.fps, ".2f"),
        shown(result.latency_ms, ".0f"),
        shown(result.latency_p95_ms, ".0f"),
        shown(result.watts, ".2f"),
        shown(result.delivered_ratio, ".1%"),
        shown(result.target_met_ratio, ".1%"),
        shown(result.seconds_over_limit, ".1f"),
        shown(result.reward, ".3f"),
        str(result.merit or ""),
        shown(result.departure_ratio, ".0%"),
    )


def _claims_table(claims: Sequence[CheckedClaim]) -> Table:
    header = ("objective", "rival", "measure", "dqn ÷ rival", "needs", "holds", "watts ÷ rival")
    rows: list[tuple[str, ...]] = [
        (
            claim.objective,
            claim.rival,
            measure_name(claim),
            str(claim.ratio),
            claim.needs,
            _yes_or_no(claim.holds),
            str(claim.watts_ratio),
        )
        for claim in claims
    ]
    return Table("does the DQN earn its place? (simulated)", header, rows)


def _scenarios_table(claims: Sequence[CheckedClaim]) -> Table:
    header = ("objective", "measure", "rival", *claims[0].scenario_ratios)
    rows = [
        (
            claim.objective,
            measure_name(claim),
            claim.rival,
            *(f"{ratio.mean:.2f}" for ratio in claim.scenario_ratios.values()),
        )
        for claim in claims
    ]
    return Table("dqn ÷ rival in each scenario (simulated)", header, list(dict.fromkeys(rows)))


def measure_name(claim: CheckedClaim) -> str:
    return FIGURE_NAMES.get(claim.figure, MERIT_NAMES[claim.objective])


def _yes_or_no(holds: bool | None) -> str:
    return {True: "yes", False: "NO", None: "needs more runs"}[holds]


def _markdown(table: Table) -> str:
    rows = [table.header, ("---",) * len(table.header), *table.rows]
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return "\n".join([f"## {table.title}", "", *lines])


def _records(trials: Sequence[ScoredRun]) -> Iterator[dict[str, object]]:
    for trial in trials:
        for step in trial.run.steps:
            outcome, clocks = step.outcome, step.plan.clocks.items()
            record = {
                "policy": trial.label,
                "objective": trial.objective,
                "scenario": trial.scenario,
                "seed": trial.seed,
                "time_s": step.time_s,
                "split": step.split,
                "routes": "; ".join(f"{r.share:.2f} {r.label}" for r in step.plan.routes),
                "clocks_mhz": "; ".join(
                    f"{node} {khz // 1000}" for node, levels in clocks for khz in levels.values()
                ),
                "fps": outcome.fps,
                "latency_ms": outcome.latency_ms,
                "watts": outcome.power_w,
                "target_met": outcome.target_met,
                "hottest_c": max(outcome.temperature_c.values(), default=None),
                "reward": step.reward.total,
                **{f"reward_{term}": value for term, value in asdict(step.reward).items()},
            }
            yield {name: round(v, 4) if isinstance(v, float) else v for name, v in record.items()}


def _plots(folder: Path, trials: Sequence[ScoredRun]) -> list[Path]:
    try:
        from placerd.simulation.evaluation.plots import draw_plots
    except ModuleNotFoundError as error:
        log.warning("no plots: they need %s, which comes with the extra 'sim'", error.name)
        return []
    return draw_plots(folder, trials)
