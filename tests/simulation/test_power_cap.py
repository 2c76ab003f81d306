"""`max_power_w` on simulated clusters, judged by the true power that no daemon sees."""

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.agents.policy import load_policy
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.simulation.boards import PI4, PI5
from placerd.simulation.scenarios import training_scenario
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.physics import SimulatedBoard
from placerd.simulation.traces import Trace
from placerd.simulation.world import NOTHING
from tests.support.power import highest_mean_w
from tests.support.scenarios import BLOCKS, pis


@pytest.fixture
def draws(monkeypatch):
    """By board, the length and the true power of each stretch that is simulated."""
    stretches, run = {}, SimulatedBoard.run

    def run_and_note(board, now_s, elapsed_s, *arguments, **keywords):
        run(board, now_s, elapsed_s, *arguments, **keywords)
        stretches.setdefault(board, []).append((elapsed_s, board.power_w))

    monkeypatch.setattr(SimulatedBoard, "run", run_and_note)
    return stretches


def capped(node, rng):
    """Most caps are low, where they are hardest to hold. Other programs must fit under it too."""
    kind = node.kind
    if not node.has_cpufreq:
        # Nothing keeps the governor from idling at the top level.
        node, least_w = replace(node, other_load_ratio=NOTHING), kind.idle_w
    else:
        others_ratio = max(node.other_load_ratio.values)
        least_w = kind.rest_w + others_ratio * (kind.busy_at_w(kind.levels_khz[0]) - kind.rest_w)
    # Building a stage cannot be paused, and a cap at idle power leaves nothing to pay for it.
    least_w *= 1.02
    return replace(node, max_power_w=least_w + (kind.busy_w - least_w) * rng.random() ** 2)


def ambush(rng):
    """Silences, in which credit is earned, and then more frames than any board can take."""
    return Trace.evenly(1e4 * (rng.random(60) < 0.5), step_s=rng.uniform(0.5, 8))


def flat_out(observation):
    """A plan that asks every board for all that it has."""
    routes = load_policy("deal").decide(observation, planner_for(observation)).routes
    nodes = observation.nodes.items()
    return Plan(routes, {name: node.board.spec.clocks_at(1) for name, node in nodes})


def planner_for(observation):
    planner = Planner()
    planner.observe(observation)
    return planner


def run(scenario, policy_name, seconds, seed=0):
    cluster, planner, outcomes = SimulatedCluster(scenario, seed), Planner(), []
    held = flat_out(cluster.observe()) if policy_name == "flat out" else None
    policy = None if held else load_policy(policy_name, seed=seed)
    while cluster.time_s < seconds:
        if policy:
            planner.observe(cluster.observe())
        outcomes.append(cluster.step(held or policy.decide(cluster.observe(), planner)))
    return outcomes, planner


def worst_ratio(seed, draws, seconds):
    rng = np.random.default_rng(seed)
    scenario = training_scenario(rng, node_count=int(rng.integers(1, 4)))
    scenario = replace(scenario, nodes=tuple(capped(node, rng) for node in scenario.nodes))
    if rng.random() < 0.5:
        scenario = replace(scenario, offered_fps=ambush(rng))
    draws.clear()
    run(scenario, ("flat out", "dqn", "flat out", "random", "deal")[seed % 5], seconds, seed)
    return max(highest_mean_w(draws[board]) / board.setup.max_power_w for board in draws)


@pytest.mark.parametrize(
    ("runs", "seconds"),
    [(25, 40), pytest.param(300, 60, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
)
def test_no_ten_seconds_draw_five_percent_more_than_the_cap(draws, runs, seconds):
    ratio, seed = max((worst_ratio(seed, draws, seconds), seed) for seed in range(runs))
    print(f"{ratio - 1:+.1%} of the cap at worst in {runs} runs, seed {seed}")
    assert 0.98 < ratio <= 1.05


@pytest.mark.parametrize("kind", [PI4, PI5], ids=["estimated", "measured"])
def test_credit_from_a_long_silence_pays_for_no_more_than_the_five_percent(draws, kind):
    cap_w = kind.busy_at_w(kind.levels_khz[1])
    load = Trace.evenly([0, 1e4], step_s=15)
    run(pis(peers=0, head={"kind": kind, "max_power_w": cap_w}, offered_fps=load), "flat out", 60)
    assert 0.9 * cap_w < highest_mean_w(*draws.values()) <= 1.05 * cap_w


@pytest.mark.parametrize("kind", [PI4, PI5], ids=["estimated", "measured"])
@pytest.mark.parametrize("share", [0.15, 0.7], ids=["resting", "slowed"])
def test_the_cap_is_used_and_the_planner_knows_what_it_leaves(kind, share):
    cap_w = kind.rest_w + share * (kind.busy_w - kind.rest_w)
    scenario = pis(peers=0, head={"kind": replace(kind, slots=1), "max_power_w": cap_w})
    outcomes, planner = run(scenario, "planner", 40)
    assert np.mean([outcome.power_w for outcome in outcomes[20:]]) > 0.92 * cap_w
    fps = np.mean([outcome.fps for outcome in outcomes[20:]])
    assert planner.shortlist()[0].prediction.fps == pytest.approx(fps, rel=0.15)


def test_the_planner_moves_work_from_a_capped_head_to_its_peer():
    def peers_share(cap_w):
        _, planner = run(pis(head={"max_power_w": cap_w}), "planner", 15)
        routes = planner.shortlist()[0].plan.routes
        return sum(route.share * (1 - route.split("head") / BLOCKS) for route in routes)

    assert peers_share(None) < 0.6
    assert peers_share(PI4.rest_w + 0.3) > 0.8


def test_a_cap_below_idle_power_runs_the_board_at_its_lowest_level():
    cluster = SimulatedCluster(pis(peers=0, head={"max_power_w": PI4.rest_w - 0.5}), 0)
    outcome = [cluster.step(Plan((Route.whole("head", BLOCKS),))) for _ in range(5)][-1]
    assert cluster.observe().nodes["head"].board.reading.limit_khz == {"policy0": 600_000}
    assert outcome.fps > 3
