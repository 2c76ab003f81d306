"""Says in plain words where a model runs, and why that plan was chosen."""

from collections.abc import Iterator, Sequence

from placerd.core.observation import Objective
from placerd.core.plan import Route
from placerd.core.prediction import Prediction
from placerd.daemon.status.status import ModelState, PlanStatus, Status

_GOALS: dict[Objective, str] = {
    "throughput": "the most frames per second",
    "latency": "the quickest answer for each frame",
    "energy": "the least energy",
}
# Predictions that are closer than this differ by less than their error.
ALIKE_RATIO = 0.03


def describe_routes(routes: Sequence[Route]) -> str:
    """Such as "cut after block 9, from pi1 to pi2"."""
    if not routes:
        return "no board can run it"
    if len(routes) == 1:
        return _way(routes[0])
    by_share = sorted(routes, key=lambda route: -route.share)
    return "; ".join(f"{max(route.share, 0.01):.0%} {_way(route)}" for route in by_share)


def explain(model: ModelState, status: Status) -> list[str]:
    """A few sentences, from the goal to the plan that came second."""
    if model.plan is None:
        return [] if model.error else ["The model is being loaded and timed."]
    if not model.plan.routes:
        return ["No board can run this model now."]
    sentences = [_goal(model, status)]
    if predicted := model.plan.predicted:
        sentences += [_limit(predicted, model.plan, status), *_rival(model, predicted, status)]
    if model.pending_plan and _labels(model.pending_plan) != _labels(model.plan):
        sentences.append(f"It is about to change: {describe_routes(model.pending_plan.routes)}.")
    return sentences


def _way(route: Route) -> str:
    stages = route.stages
    if len(stages) == 1:
        return f"whole on {stages[0].node}"
    cuts = " and ".join(str(stage.end) for stage in stages[:-1])
    return f"cut after block {cuts}, from {' to '.join(stage.node for stage in stages)}"


def _goal(model: ModelState, status: Status) -> str:
    if status.paused:
        return "placerd is paused, so the plan stays as it was."
    if "pin" in status.overrides | model.overrides:
        return "An operator has pinned the plan, or a part of it."
    targets = [f"{model.target_fps:g} frames/s"] if model.target_fps else []
    targets += [f"at most {model.max_latency_ms:g} ms"] if model.max_latency_ms else []
    if not targets:
        return f"The goal is {_GOALS[model.objective]}."
    missed = ", which is being missed" if model.target_met is False else ""
    return (
        f"The goal is {_GOALS[model.objective]}, with a target of {' and '.join(targets)}{missed}."
    )


def _limit(predicted: Prediction, plan: PlanStatus, status: Status) -> str:
    pace = f"about {_figure(predicted.capacity_fps)} frames/s"
    if predicted.bottleneck == "demand":
        return f"This plan keeps up with every frame, and has room for {pace}."
    working = {stage.node for route in plan.routes for stage in route.stages}
    boards = [board for board in (status, *status.peers) if board.node in working] or [status]
    hottest = max(boards, key=lambda board: (board.temperature_c or 0) - board.temperature_limit_c)
    causes = {
        "compute": "computing is what takes the time",
        "link": "the network cannot carry more",
        "heat": f"any faster, {hottest.node} would pass {hottest.temperature_limit_c:g}\u00a0°C",
        "memory": "a faster one does not fit in memory",
    }
    if capped := [board.node for board in boards if board.capped_by]:
        causes["compute"] = causes["heat"] = f"a cap on {capped[0]}'s power or clock allows no more"
    return f"This plan can give {pace}: {causes[predicted.bottleneck]}."


def _rival(model: ModelState, predicted: Prediction, status: Status) -> Iterator[str]:
    """Compares with the best plan that puts the work elsewhere."""
    assert model.plan
    if not any(peer.usable for peer in status.peers):
        yield "No other board can take work at present."
        return
    for plan in model.runners_up:
        if plan.predicted and plan.routes and _labels(plan) != _labels(model.plan):
            outcome = _compared(plan.predicted, predicted, model.objective)
            yield f"The next choice ({describe_routes(plan.routes)}) would {outcome}."
            return


def _compared(other: Prediction, chosen: Prediction, objective: Objective) -> str:
    """By the first figure in which they differ, beginning with the one that the goal names."""
    figures = {
        "throughput": (other.fps, chosen.fps, 1, "give {} frames/s instead of {}"),
        "latency": (other.latency_ms, chosen.latency_ms, -1, "take {} ms a frame instead of {}"),
        "energy": (other.power_w, chosen.power_w, -1, "use {} W instead of {}"),
    }
    for theirs, ours, sign, words in (figures.pop(objective), *figures.values()):
        if abs(theirs - ours) > ALIKE_RATIO * max(theirs, ours):
            outcome = words.format(_figure(theirs), _figure(ours))
            if sign * (theirs - ours) > 0:
                return f"{outcome}, but heat, bursts and the cost of changing count too"
            return outcome
    return "do about as well"


def _labels(plan: PlanStatus) -> set[str]:
    return {route.label for route in plan.routes}


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}"
