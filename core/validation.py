"""Whether a plan or a pin can run on this model and cluster, and if not, why."""

import itertools
from collections.abc import Mapping, Sequence

from placerd.core.board import Clocks
from placerd.core.errors import PlanError
from placerd.core.observation import Observation
from placerd.core.plan import CODECS_BY_PRECISION, MAX_NODES, MAX_ROUTES, Pin, Plan, Route, Stage

SHARE_TOLERANCE = 1e-3


def check_plan(plan: Plan, observation: Observation) -> None:
    """Raise PlanError unless the plan can run now. Whether it honours the pin is not checked."""
    check_routes(plan.routes, observation)
    _check_clocks(plan.clocks, observation)


def check_pin(pin: Pin, observation: Observation) -> None:
    """Raise PlanError unless some plan can honour the pin now."""
    if pin.split is not None and pin.routes is not None:
        raise PlanError("pin either a split or routes, not both")
    if pin.routes is not None:
        if not pin.routes:
            raise PlanError("a pin needs at least one route")
        check_routes(pin.routes, observation)
    if pin.split is not None:
        _check_split(pin.split, observation)
    if pin.frequency_khz is not None and pin.frequency_khz <= 0:
        raise PlanError("a pinned frequency must be above zero")
    for node, clocks in (pin.clocks or {}).items():
        _levels_by_domain(node, clocks, observation)


def check_routes(routes: Sequence[Route], observation: Observation) -> None:
    if not routes:
        if route := fitting_route(observation):
            raise PlanError(f"the plan has no route, although {route.label} fits")
        return
    if len(routes) > MAX_ROUTES:
        raise PlanError(f"a plan holds at most {MAX_ROUTES} routes, not {len(routes)}")
    shares = [route.share for route in routes]
    if not (all(share > 0 for share in shares) and abs(sum(shares) - 1) <= SHARE_TOLERANCE):
        raise PlanError(f"the routes' shares must be positive and add up to 1, not {shares}")
    check_shape(routes, observation)
    for route in routes:
        _check_allowed(route, observation)
    _check_memory(routes, observation)


def check_shape(routes: Sequence[Route], observation: Observation) -> None:
    """Raise PlanError unless each route leads through the whole model, on nodes that are there."""
    for route in routes:
        _check_route(route, observation)


def plan_can_run(plan: Plan, observation: Observation) -> bool:
    try:
        check_plan(plan, observation)
    except PlanError:
        return False
    return True


def routes_can_run(routes: Sequence[Route], observation: Observation) -> bool:
    return plan_can_run(Plan(tuple(routes)), observation)


def fitting_route(observation: Observation, *, split: int | None = None) -> Route | None:
    """Some route that can run, on as few peers as possible, however slow it is.

    For each set of peers it keeps the stages that get furthest into the model. There are at most
    128 such sets.
    """
    block_count = observation.profile.block_count
    if split is not None and not 0 <= split <= block_count:
        return None
    opening = _opening(observation, split)
    if opening is None:
        return None
    peers = [node for node in observation.nodes if node != observation.head][: MAX_NODES - 1]
    furthest = {frozenset[str](): opening}
    while furthest:
        longer: dict[frozenset[str], tuple[Stage, ...]] = {}
        for used, stages in furthest.items():
            if _end(stages) == block_count:
                return Route(stages)
            for peer in (peer for peer in peers if peer not in used):
                stage = _longest_stage(peer, _end(stages), observation)
                if stage and stage.end > _end(longer.get(used | {peer}, ())):
                    longer[used | {peer}] = (*stages, stage)
        furthest = longer
    return None


def _end(stages: Sequence[Stage]) -> int:
    return stages[-1].end if stages else 0


def _opening(observation: Observation, split: int | None) -> tuple[Stage, ...] | None:
    """What the head runs: as much as it can, or exactly `split` blocks. None if it cannot."""
    if split is None:
        stage = _longest_stage(observation.head, 0, observation)
    else:
        stage = Stage(observation.head, 0, split) if split else None
    if (stage.end if stage else 0) < observation.least_split:
        return None
    if stage is None:
        return ()
    return (stage,) if _can_hold(stage, observation) else None


def _longest_stage(node: str, start: int, observation: Observation) -> Stage | None:
    view = observation.nodes[node]
    if view.board.verdict.shedding:
        return None
    sizes = itertools.accumulate(block.memory_bytes for block in observation.profile.blocks[start:])
    longest = start + sum(size <= view.memory_budget_bytes for size in sizes)
    ends = (end for end in range(longest, start, -1) if (start, end) not in view.banned_spans)
    return next((Stage(node, start, end) for end in ends), None)


def _can_hold(stage: Stage, observation: Observation) -> bool:
    view = observation.nodes[stage.node]
    fits = observation.profile.memory_bytes(*stage.span) <= view.memory_budget_bytes
    return fits and not view.board.verdict.shedding and stage.span not in view.banned_spans


def _check_split(split: int, observation: Observation) -> None:
    block_count = observation.profile.block_count
    if not 0 <= split <= block_count:
        raise PlanError(f"the split must be from 0 to {block_count}, not {split}")
    _check_inputs_stay(f"split {split}", split, observation)
    if split < block_count and len(observation.nodes) == 1:
        raise PlanError(f"split {split} needs a peer, and none is ready")
    if fitting_route(observation, split=split) is None:
        raise PlanError(
            f"no route with split {split} can run: "
            "a node lacks the memory, is too hot, or has failed to load that stage"
        )


def _check_route(route: Route, observation: Observation) -> None:
    stages, block_count = route.stages, observation.profile.block_count
    edges = [0, *(stage.end for stage in stages)]
    consecutive = all(s.start == edge < s.end for s, edge in zip(stages, edges, strict=False))
    if not consecutive or edges[-1] != block_count:
        raise PlanError(f"route {route.label} must cover blocks 0 to {block_count}, in order")
    nodes = [stage.node for stage in stages]
    if len(set(nodes)) < len(nodes) or observation.head in nodes[1:]:
        raise PlanError(f"route {route.label} returns to a node that the frame has left")
    if len(nodes) > MAX_NODES:
        raise PlanError(f"a route crosses at most {MAX_NODES} nodes, not {len(nodes)}")
    for node in nodes:
        _check_known(node, observation)


def _check_allowed(route: Route, observation: Observation) -> None:
    _check_inputs_stay(f"route {route.label}", route.split(observation.head), observation)
    for stage in route.stages:
        _check_stage(stage, observation)


def _check_inputs_stay(label: str, split: int, observation: Observation) -> None:
    if split < observation.least_split:
        raise PlanError(
            f"{label} sends an input away, which pipeline.keep_input_local forbids; "
            f"the first split that does not is {observation.least_split}"
        )


def _check_stage(stage: Stage, observation: Observation) -> None:
    view, precision = observation.nodes[stage.node], observation.goal.transfer_precision
    if view.board.verdict.shedding:
        raise PlanError(f"{stage.node} is too hot to take work")
    if stage.span in view.banned_spans:
        raise PlanError(f"blocks {stage.start} to {stage.end} have failed on {stage.node} before")
    if stage.codec not in CODECS_BY_PRECISION[precision]:
        raise PlanError(f"pipeline.transfer_precision is {precision}, which forbids {stage.codec}")


def _check_memory(routes: Sequence[Route], observation: Observation) -> None:
    plan = Plan(tuple(routes))
    for node in sorted(plan.nodes):
        needed = observation.profile.stages_bytes(plan.spans_on(node))
        budget = observation.nodes[node].memory_budget_bytes
        if needed > budget:
            raise PlanError(
                f"the stages on {node} need {needed / 1e6:.0f} MB, and it has {budget / 1e6:.0f} MB"
            )


def _check_clocks(clocks_by_node: Mapping[str, Clocks], observation: Observation) -> None:
    for node, clocks in clocks_by_node.items():
        levels = _levels_by_domain(node, clocks, observation)
        for domain, frequency_khz in clocks.items():
            if frequency_khz not in levels[domain]:
                raise PlanError(f"{domain} of {node} has no level of {frequency_khz} kHz")


def _levels_by_domain(
    node: str, clocks: Clocks, observation: Observation
) -> dict[str, tuple[int, ...]]:
    """The node's levels, once it is clear that it has every domain in `clocks`."""
    _check_known(node, observation)
    domains = observation.nodes[node].board.spec.domains
    levels = {domain.name: domain.frequencies_khz for domain in domains}
    for name in clocks:
        if name not in levels:
            raise PlanError(
                f"{node} has no frequency domain {name!r}; it has {', '.join(levels) or 'none'}"
            )
    return levels


def _check_known(node: str, observation: Observation) -> None:
    if node not in observation.nodes:
        raise PlanError(f"no node {node!r} is ready; there are {', '.join(observation.nodes)}")
