"""Each own model's part of the status."""

import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from placerd.core.names import DEFAULT_NAME
from placerd.core.objectives import target_met
from placerd.core.problem import Problem
from placerd.daemon.commands.settings import Settings
from placerd.daemon.own_models import OwnModel
from placerd.daemon.status.engines import engine_status
from placerd.daemon.status.parts import plan_fields
from placerd.daemon.status.readiness import STOPPING_CODES
from placerd.daemon.status.status import ModelState
from placerd.pipeline.protocol.messages import ModelReport


def model_state(model: OwnModel, settings: Settings, report: ModelReport | None) -> ModelState:
    record, goal = model.record, settings.goal(model.name)
    revision, profile = record.revision, record.profile
    file = Path((revision.settings if revision else model.settings).path)
    max_fps = settings.max_fps(model.name)
    met = target_met(goal, model.meter.recent.within(max_fps))
    problems = tuple(_problems(model, target_missed=met is False))
    if list(settings.models) != [DEFAULT_NAME]:
        problems = tuple(replace(p, message=f"Model {model.name}: {p.message}") for p in problems)
    plans = plan_fields(settings.config.node.id, model.planner)
    # A model that has just been swapped in runs at home until it has a plan.
    has_route = plans["plan"] is not None or (revision is not None and model.swaps > 0)
    return ModelState(
        **plans,
        name=file.stem,
        file=str(file),
        id=revision.model_id if revision else None,
        revision=model.revision,
        blocks=profile.block_count if profile else None,
        ready=has_route and not any(problem.code in STOPPING_CODES for problem in problems),
        swapping=record.is_swapping,
        swaps=model.swaps,
        error=record.refusal.error if record.refusal else None,
        policy=model.planner.policy.host.active,
        objective=goal.objective,
        target_fps=goal.target_fps,
        max_latency_ms=goal.max_latency_ms,
        target_met=met,
        max_fps=max_fps,
        overrides=settings.overrides.get("models", {}).get(model.name, {}),
        frames=model.meter.status,
        problems=problems,
        engine=engine_status(report.status if report else None),
    )


def _problems(model: OwnModel, *, target_missed: bool) -> Iterator[Problem]:
    yield from model.record.problems(time.monotonic())
    yield from model.planner.problems
    if target_missed:
        yield Problem(
            code="target_missed",
            message="The target is not being met; the plan comes as close as it can.",
            fix="`placerd status` shows what holds it back.",
        )
