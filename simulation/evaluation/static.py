"""The rival `static`: the best routes and clocks to hold for a whole run, chosen in hindsight."""

import functools
import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from placerd.agents.classic import DealPolicy, LocalPolicy
from placerd.core.objectives import RewardFunction
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.simulation.loads import peak_fps
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import Step, run_episode, summarise
from placerd.simulation.world import Scenario

# A plan could cut its latency by dropping frames, so it must deliver this much of what `deal` does.
MIN_DELIVERY_OVER_DEAL = 0.99
# The planner is asked for plans at these shares of the load's peak.
PEAK_RATIOS = (1.0, 0.7, 0.35)
FINALISTS = 2


def best_static_run(
    scenario: Scenario, seed: int, own_reward: RewardFunction | None = None
) -> list[Step]:
    """Run each of the planner's mixes of routes, and then climb the clocks of the best few."""
    cluster, planner = SimulatedCluster(scenario, seed), Planner()
    observation, objective = cluster.observe(), scenario.goal.objective
    planner.observe(observation)

    runs: dict[str, list[Step]] = {}

    def run(plan: Plan) -> list[Step]:
        if repr(plan) not in runs:
            held = SimulatedCluster(scenario, seed)
            runs[repr(plan)] = list(
                run_episode(held, lambda _: plan, scenario.duration_s, own_reward)
            )
        return runs[repr(plan)]

    plans = _starting_plans(cluster, planner)
    enough_fps = MIN_DELIVERY_OVER_DEAL * summarise(run(plans[0])).fps

    def worth(plan: Plan) -> tuple[float, float]:
        summary = summarise(run(plan))
        if own_reward:
            return 0.0, summary.reward
        delivery = min(summary.fps, enough_fps) if objective == "latency" else 0.0
        return delivery, summary.merit(objective)

    def climb(plan: Plan, *, each_node: bool) -> Plan:
        while True:
            others = _neighbours(plan, observation, each_node=each_node)
            better = next((other for other in others if worth(other) > worth(plan)), None)
            if better is None:
                return plan
            plan = better

    by_routes = {plan.routes: plan for plan in sorted(plans, key=worth)}
    finalists = sorted(by_routes.values(), key=worth)[-FINALISTS:]
    best = max(map(functools.partial(climb, each_node=False), finalists), key=worth)
    return run(climb(best, each_node=True))


def _starting_plans(cluster: SimulatedCluster, planner: Planner) -> list[Plan]:
    """`deal`'s comes first. All are made with each link's true mean rate over the run."""
    scenario, observation = cluster.scenario, cluster.observe()
    links, load = cluster.coming_links(scenario.duration_s), scenario.offered_fps
    planner.foresee(links=links)
    simple = [policy.decide(observation, planner) for policy in (DealPolicy(), LocalPolicy())]
    by_routes: dict[object, Plan] = {}
    peak = peak_fps(load)
    for fps in [None] if math.isinf(peak) else [ratio * peak for ratio in PEAK_RATIOS]:
        planner.foresee(links=links, offered_fps=fps)
        for candidate in planner.shortlist():
            if candidate.plan.clocks or not by_routes:
                stages = frozenset(
                    (route.stages, round(route.share, 1)) for route in candidate.plan.routes
                )
                by_routes.setdefault(stages, candidate.plan)
    return simple + list(by_routes.values())


def _neighbours(plan: Plan, observation: Observation, *, each_node: bool) -> Iterator[Plan]:
    """The plan with the other kind of floor, or with clocks one level away."""
    specs = {name: view.board.spec for name, view in observation.nodes.items()}
    clocks = {
        name: plan.clocks.get(name) or spec.clocks_at(1.0 if name in plan.nodes else 0.0)
        for name, spec in specs.items()
        if spec.domains
    }
    used = [name for name in clocks if name in plan.nodes]
    groups = [[name] for name in clocks] if each_node else [used]
    moves = [dict.fromkeys(names, step) for names in groups for step in (-1, 1)]
    if each_node:
        moves += [{up: 1, down: -1} for up, down in itertools.permutations(used, 2)]
    for move in moves:
        moved = {
            name: {
                domain.name: _level_beside(domain.frequencies_khz, clocks[name][domain.name], step)
                for domain in specs[name].domains
            }
            for name, step in move.items()
        }
        yield Plan(plan.routes, clocks | moved, plan.low_floor or not plan.clocks)
    yield replace(plan, clocks=clocks, low_floor=bool(plan.clocks) and not plan.low_floor)


def _level_beside(levels_khz: tuple[int, ...], level_khz: int, step: int) -> int:
    return levels_khz[min(max(levels_khz.index(level_khz) + step, 0), len(levels_khz) - 1)]
