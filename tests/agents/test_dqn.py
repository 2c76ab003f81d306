"""The policy with its shipped weights."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.agents.checkpoint import Checkpoint, CheckpointError, write_checkpoint
from placerd.agents.classic import PlannerPolicy, RandomPolicy
from placerd.agents.dqn import DqnPolicy, UntrainedPolicy, best_action
from placerd.agents.features import FeatureReader
from placerd.agents.network import MAX_CORRECTION
from placerd.core.observation import Goal, Traffic
from placerd.core.planner import Planner
from placerd.simulation.held_out import evaluation_scenarios
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise
from placerd.simulation.traces import Trace
from tests.support.marks import slow
from tests.support.observations import make_observation
from tests.support.scenarios import pis


def run(policy, scenario, duration_s=60):
    planner = Planner()

    def decide(observation):
        planner.observe(observation)
        return policy.decide(observation, planner)

    return list(run_episode(SimulatedCluster(scenario, 0), decide, duration_s))


@pytest.mark.parametrize("objective", ["throughput", *slow("latency", "energy")])
def test_the_shipped_weights_keep_up_with_the_planner_and_beat_chance(objective):
    def merit(make_policy):
        runs = (run(make_policy(), case) for case in evaluation_scenarios(objective, 0)[:3])
        return np.exp(np.mean([np.log(summarise(steps).merit(objective)) for steps in runs]))

    dqn = merit(DqnPolicy)

    assert dqn > 0.97 * merit(PlannerPolicy)
    assert dqn > merit(lambda: RandomPolicy(0))


def test_on_cool_boards_and_a_steady_link_the_plan_stands():
    desk = evaluation_scenarios("throughput", 0)[0]
    nodes = tuple(replace(node, link_mbps=Trace.constant(100.0)) for node in desk.nodes)

    def changes(policy):
        steps = run(policy, replace(desk, nodes=nodes, temperature_limit_c=110), 90)[30:]
        return sum(step.plan != after.plan for step, after in itertools.pairwise(steps))

    assert changes(DqnPolicy()) <= changes(PlannerPolicy()) + 2


def test_wild_weights_change_the_choice_but_never_to_a_much_worse_plan(tmp_path):
    observation, planner = make_observation(mbps=20), Planner()
    planner.observe(observation)
    best, *_, worst = planner.shortlist()
    chosen = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        wild = Checkpoint.untrained(rng)
        wild.network.weights["head.weight"][:] = rng.normal(0, 100, (2, 64))
        write_checkpoint(wild, tmp_path / "wild")
        chosen.append(planner.assess(DqnPolicy(tmp_path / "wild").decide(observation, planner)))

    lowest_score = min(candidate.score for candidate in chosen)
    assert worst.score < (1 - 1.1 * MAX_CORRECTION) * best.score < lowest_score < best.score


@pytest.mark.parametrize("backlog_frames", [0, 1])
def test_while_frames_wait_the_network_has_no_stages_of_its_own_built(backlog_frames):
    observation = make_observation(traffic=Traffic(backlog_frames=backlog_frames))
    planner = Planner()
    planner.observe(observation)
    situation = FeatureReader().read(observation, planner)
    usable = situation.candidates[0].plan.sessions | observation.plan.sessions
    is_new = np.array([not each.plan.sessions <= usable for each in situation.candidates])
    likes_new_stages = SimpleNamespace(q_values=lambda _: is_new.astype(float))

    assert is_new[best_action(likes_new_stages, situation)] == (not backlog_frames)


def test_a_damaged_checkpoint_is_an_error_unless_a_daemon_must_go_on(tmp_path):
    path = tmp_path / "mine.safetensors"
    path.write_bytes(b"\0" * 100)
    scenario = evaluation_scenarios("throughput", 0)[0]

    with pytest.raises(CheckpointError):
        DqnPolicy(path)
    lenient = DqnPolicy(path, strict=False)

    assert [problem.code for problem in lenient.problems] == ["bad_checkpoint"]
    assert run(lenient, scenario, 5) == run(DqnPolicy(), scenario, 5)


def test_deciding_and_supervising_a_learner_need_no_torch():
    code = (
        "import sys, placerd.agents.dqn, placerd.daemon.children.learner;"
        "assert 'torch' not in sys.modules"
    )

    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_a_control_process_that_only_decides_loads_no_large_module_that_it_does_not_use():
    code = (
        "import sys, numpy; before = set(sys.modules);"
        "import placerd.daemon.service, placerd.agents.dqn; print(*set(sys.modules) - before)"
    )

    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()

    assert not {"numpy.random", "statistics", "difflib", "asyncio", "onnx", "PIL"}.intersection(
        loaded
    )


@pytest.mark.parametrize("objective", ["throughput", *slow("latency"), "energy"])
@pytest.mark.parametrize("fps", [0.0, 8.0], ids=["idle", "steady"])
def test_once_settled_the_plan_changes_at_most_once_a_minute(objective, fps):
    scenario = pis(goal=Goal(objective=objective), offered_fps=Trace((0.0, 3.0), (8.0, fps)))
    steps = run(DqnPolicy(), scenario, 85)[25:]
    assert sum(step.plan != after.plan for step, after in itertools.pairwise(steps)) <= 1


def test_the_shipped_weights_stand_ready_for_bursts_and_untrained_ones_do_not():
    scenario = pis(
        goal=Goal(objective="latency"), offered_fps=Trace((0.0, 4.5, 6.5), (1.0, 17.0, 1.0), 8.0)
    )
    trained, untrained = (
        summarise(run(policy, replace(scenario, latency_from_arrival=True), 48))
        for policy in (DqnPolicy(), UntrainedPolicy())
    )
    assert trained.latency_ms < 0.95 * untrained.latency_ms
    assert trained.delivered_ratio > 0.99
