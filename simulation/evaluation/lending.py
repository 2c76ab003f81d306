"""Boards with a camera each, which lend to each other or stay apart."""

from collections.abc import Sequence

import numpy as np

from placerd.agents.policy import load_policy
from placerd.core.observation import Goal, Objective, Observation
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.simulation.boards import PI5, PI5_FAN
from placerd.simulation.held_out import LOAD_PEAK_RATIO
from placerd.simulation.held_out_loads import held_out_loads
from placerd.simulation.loads import with_peak
from placerd.simulation.models import measured_workload
from placerd.simulation.simulator.lending import Decide, LendingCluster
from placerd.simulation.simulator.outcome import Outcome
from placerd.simulation.traces import LINK_KINDS
from placerd.simulation.world import NodeSetup, Scenario

MODELS = ("resnet18", "resnet50", "efficientnet_b0", "mobilenet_v2")
LINK_LENGTH_S = 300
ROUND_TRIP_MS = 0.4


def camera_boards(objective: Objective, seed: int) -> list[Scenario]:
    """Four Pi 5s with fans, on one switch. The seed picks their scenes."""
    loads, rng = held_out_loads(seed), np.random.default_rng(seed)
    scenarios = []
    for number, model in enumerate(MODELS):
        workload, load = measured_workload(model), loads[(seed + number) % len(loads)]
        board = NodeSetup(
            name=f"pi{number}",
            kind=PI5,
            cooling=PI5_FAN,
            link_mbps=LINK_KINDS["gigabit"].draw(rng, LINK_LENGTH_S),
            round_trip_ms=ROUND_TRIP_MS,
        )
        scenarios.append(
            Scenario(
                name=board.name,
                goal=Goal(objective=objective),
                workload=workload,
                nodes=(board,),
                offered_fps=with_peak(load, LOAD_PEAK_RATIO * workload.capacity_fps(PI5)),
                latency_from_arrival=True,
            )
        )
    return scenarios


def deciding_with(policy_name: str, seed: int) -> Decide:
    policy, planner = load_policy(policy_name, seed=seed), Planner()

    def decide(observation: Observation) -> Plan:
        planner.observe(observation)
        return policy.decide(observation, planner)

    return decide


def lending(boards: Sequence[Scenario], seed: int, duration_s: float, policy: str) -> list[Outcome]:
    policies = {board.nodes[0].name: deciding_with(policy, seed) for board in boards}
    return list(LendingCluster(boards, seed).run(policies, duration_s).values())


def apart(boards: Sequence[Scenario], seed: int, duration_s: float) -> list[Outcome]:
    """Each runs its whole model itself, with every slot in use and its clocks left to ondemand."""

    def at_home(observation: Observation) -> Plan:
        return Plan((Route.whole(observation.head, observation.profile.block_count),))

    policies = {board.nodes[0].name: at_home for board in boards}
    return list(LendingCluster(boards, seed).run(policies, duration_s).values())
