"""A Gymnasium environment in which one action sets the cut and every node's clock."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from placerd.core.cost.routes import usable_codecs
from placerd.core.errors import PlacerdError
from placerd.core.objectives import (
    DEFAULT_WEIGHTS,
    RewardWeights,
    blocked_ratio,
    demand_fps,
    reference_ms,
    reward_terms,
)
from placerd.core.observation import NodeView, Objective, Observation
from placerd.core.plan import MAX_NODES, Codec, Plan, Route
from placerd.core.validation import fitting_route, routes_can_run
from placerd.simulation.scenarios import OBJECTIVES, training_scenario
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import SteppedCluster
from placerd.simulation.simulator.live import LiveCluster
from placerd.simulation.world import Scenario

Features = NDArray[np.float32]
Action = NDArray[np.integer[Any]]

# Cuts are named by the share of the model's time that stays on the head, so any model fits.
CUTS = (0.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)
HOME_SHARES = (0.0, 0.25, 0.5, 0.75)
CLOCKS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)

FEATURE_LIMIT = 5.0
_CLUSTER_FEATURES = len(OBJECTIVES) + 5 + len(CUTS)
_NODE_FEATURES = 7


class JointEnv(gymnasium.Env[Features, Action]):
    """An action is a cut, a share of whole frames for the head, a peer, and a clock for each node.

    Each episode draws a training scenario, unless `scenario` makes them. With `control_socket` it
    drives that daemon's cluster instead, behind the guards, and `reset` leaves the boards as they
    are. docs/internals/simulation.md lists the actions and the features.
    """

    def __init__(
        self,
        *,
        node_count: int = 2,
        objective: Objective | None = None,
        weights: RewardWeights = DEFAULT_WEIGHTS,
        episode_steps: int = 240,
        scenario: Callable[[np.random.Generator], Scenario] | None = None,
        control_socket: Path | str | None = None,
        render_mode: str | None = None,
    ) -> None:
        """Nothing is rendered; `render_mode` is there because training scripts pass it."""
        if objective is not None and objective not in OBJECTIVES:
            raise PlacerdError(f"there is no objective {objective!r}; use {', '.join(OBJECTIVES)}")
        if not 1 <= node_count <= MAX_NODES:
            raise PlacerdError(f"node_count must be 1 to {MAX_NODES}, not {node_count}")
        if episode_steps < 1:
            raise PlacerdError(f"episode_steps must be at least 1, not {episode_steps}")
        if not isinstance(weights, RewardWeights):
            raise PlacerdError("weights must be a placerd.core.objectives.RewardWeights")
        if objective and (scenario or control_socket):
            raise PlacerdError("leave objective out: a scenario or a running cluster has its own")
        self._node_count = node_count
        self._weights = weights
        self._episode_steps = episode_steps
        self._draw = scenario or functools.partial(
            training_scenario, objective=objective, node_count=node_count
        )
        self._live = LiveCluster(control_socket) if control_socket else None
        self._cluster: SteppedCluster | None = None
        self._steps = 0
        choices = [len(CUTS), len(HOME_SHARES), max(1, node_count - 1)]
        self.action_space = spaces.MultiDiscrete(choices + [len(CLOCKS)] * node_count)
        size = _CLUSTER_FEATURES + _NODE_FEATURES * node_count
        self.observation_space = spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (size,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Features, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._cluster = self._live or SimulatedCluster(self._draw(rng), int(rng.integers(2**32)))
        self._steps = 0
        observation = self._cluster.observe()
        if (found := len(observation.nodes)) > self._node_count:
            raise PlacerdError(f"the cluster has {found} nodes; pass node_count={found}")
        return _features(observation, self._node_count), {}

    def step(self, action: Action) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        if self._cluster is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if not self.action_space.contains(np.asarray(action)):
            raise gymnasium.error.InvalidAction(f"{action} is not in {self.action_space}")
        outcome = self._cluster.step(plan_for(action, self._cluster.observe()))
        observation = self._cluster.observe()
        terms = reward_terms(observation, self._weights)
        self._steps += 1
        info = {"fps": outcome.fps, "watts": outcome.power_w, "reward_terms": asdict(terms)}
        truncated = self._steps >= self._episode_steps
        return _features(observation, self._node_count), terms.total, False, truncated, info

    def close(self) -> None:
        if self._live:
            self._live.release()


def plan_for(action: Action, observation: Observation) -> Plan:
    """Always a valid plan: routes that cannot run now give way to one that can."""
    cut, home_share, peer_number, *clock_choices = map(int, action)
    head, block_count = observation.head, observation.profile.block_count
    peers, split = list(observation.nodes)[1:], _splits(observation)[cut]
    home = Route.whole(head, block_count)
    routes: tuple[Route, ...] = (home,)
    if peer_number < len(peers) and split < block_count:
        peer, share = peers[peer_number], HOME_SHARES[home_share]
        away = Route.cut(head, peer, split, block_count, _quickest_codec(observation, peer, split))
        routes = (replace(away, share=1 - share), replace(home, share=share)) if share else (away,)
    if not routes_can_run(routes, observation):
        routes = (route,) if (route := fitting_route(observation)) else ()

    clocks = {}
    for (name, node), choice in zip(observation.nodes.items(), clock_choices, strict=False):
        clocks[name] = {
            domain.name: levels[round(CLOCKS[choice] * (len(levels) - 1))]
            for domain in node.board.spec.domains
            for levels in (domain.frequencies_khz,)
        }
    return Plan(routes, clocks)


def _splits(observation: Observation) -> list[int]:
    """The split for each of `CUTS`."""
    blocks = observation.profile.blocks
    ends_ms = list(itertools.accumulate(block.time_ms for block in blocks))
    middles_ms = [end - block.time_ms / 2 for end, block in zip(ends_ms, blocks, strict=True)]
    return [0, *(bisect.bisect(middles_ms, cut * ends_ms[-1]) for cut in CUTS[1:])]


def _bytes_per_ms(observation: Observation, node: str) -> float:
    links = (k for k in observation.links if (k.sender, k.receiver) == (observation.head, node))
    return max(1.0, next((link.bandwidth_bytes_per_s / 1000 for link in links), math.inf))


def _quickest_codec(observation: Observation, peer: str, split: int) -> Codec:
    def time_ms(codec: Codec) -> float:
        cost = observation.profile.transfers[split][codec]
        return cost.encode_ms + cost.wire_bytes / _bytes_per_ms(observation, peer) + cost.decode_ms

    return min(usable_codecs(observation, split), key=time_ms)


def _features(observation: Observation, node_count: int) -> Features:
    """Dimensionless, with the head's time for the whole model as the unit of time."""
    goal, traffic, profile = observation.goal, observation.traffic, observation.profile
    unit_ms = reference_ms(profile)
    split = observation.plan.split(observation.head) or 0
    input_bytes = max(1, profile.transfers[0]["raw"].wire_bytes)
    values = [
        *(float(goal.objective == objective) for objective in OBJECTIVES),
        traffic.fps * unit_ms / 1000,
        demand_fps(goal, traffic) * unit_ms / 1000,
        blocked_ratio(traffic),
        math.log((traffic.latency_ms or unit_ms) / unit_ms),
        profile.time_ms(0, split) * profile.clock_ratio / unit_ms,
        *(
            math.log(max(1, profile.transfers[each]["raw"].wire_bytes) / input_bytes)
            for each in _splits(observation)
        ),
    ]
    for name, node in list(observation.nodes.items())[:node_count]:
        input_ms = input_bytes / _bytes_per_ms(observation, name)
        values += [1.0, math.log1p(input_ms / unit_ms), *_board_features(node)]
    absent = _CLUSTER_FEATURES + _NODE_FEATURES * node_count - len(values)
    return np.clip(np.array(values + [0.0] * absent, np.float32), -FEATURE_LIMIT, FEATURE_LIMIT)


def _board_features(node: NodeView) -> list[float]:
    board, reading = node.board, node.board.reading
    headroom_c = math.inf
    if reading.temperature_c is not None:
        headroom_c = board.temperature_limit_c - reading.temperature_c
    return [
        math.log(node.slowness),
        headroom_c / 10,
        board.spec.clock_ratio(reading.actual_khz),
        0.0 if board.verdict.shedding else board.verdict.ceiling_ratio,
        reading.load_ratio,
    ]


gymnasium.register("placerd/Joint-v0", entry_point="placerd.simulation.joint_env:JointEnv")
