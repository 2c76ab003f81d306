"""The engines that a node's models run on, as its status shows them."""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import asdict

from placerd.core.problem import Problem
from placerd.daemon.status.status import EngineStatus
from placerd.pipeline.protocol.messages import ModelStatus, WorkerReport


def engine_status(model: ModelStatus | None) -> EngineStatus | None:
    if model is None or not model.loaded:
        return None
    report = model.engine
    return EngineStatus(
        **asdict(model.setup),
        is_racing=report.is_racing,
        race=report.race.entries if report.race else (),
        notes=report.notes,
    )


def served_engines(report: WorkerReport, own_names: Collection[str]) -> dict[str, EngineStatus]:
    """By the name that each model has on its head, or `head/name` if that alone is ambiguous."""
    engines = {
        (head, model.name): engine
        for head, models in report.served.items()
        for model in models
        if (engine := engine_status(model))
    }
    counts = Counter([*own_names, *(name for _, name in engines)])
    return {
        name if counts[name] == 1 else f"{head}/{name}": engine
        for (head, name), engine in engines.items()
    }


def engine_problems(report: WorkerReport) -> Iterator[Problem]:
    own = [model.status for model in report.models.values() if model.status]
    for model in (*own, *(model for models in report.served.values() for model in models)):
        if model.engine.is_refused:
            reasons = "; ".join(model.engine.notes)
            yield Problem(
                code="engine_fallback",
                message=f"Model {model.name} does not run as its config asks: {reasons}.",
                fix="Frames still get their results. `placerd doctor` tries OpenVINO, and "
                "`pipeline.engine: onnxruntime` does without it.",
            )
