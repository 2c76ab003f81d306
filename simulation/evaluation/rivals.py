"""The policies that an evaluation compares, each set up to do its best."""

import contextlib
import signal
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from placerd.agents.classic import FixedPolicy
from placerd.agents.dqn import UntrainedPolicy
from placerd.agents.own_reward import load_reward
from placerd.agents.policy import Policy, checked_plan, is_user_policy, load_policy
from placerd.core.cost.routes import usable_codecs, worthwhile_cuts
from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardFunction
from placerd.core.observation import Observation
from placerd.core.plan import Pin, Plan, Route
from placerd.core.planner import Planner
from placerd.core.tuning import TUNINGS
from placerd.core.validation import routes_can_run
from placerd.simulation.evaluation.static import best_static_run
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import Step, SteppedCluster, run_episode, summarise
from placerd.simulation.world import Scenario

STALLED_AFTER_S = 10.0
ABOVE_EVERY_LEVEL_KHZ = 100_000_000


class Entrant(Struct, frozen=True, kw_only=True):
    label: str
    policy: str
    """A name for `load_policy`, or `foresight`, `static` or `untrained`."""
    checkpoint: Path | None = None
    tuning: str = "default"
    only: Literal["clocks", "split"] | None = None
    """Leave it one of the two controls: the model stays at home, or the clocks as found."""
    reward: str | None = None
    """A user's function to score its periods with."""

    @property
    def own_reward(self) -> RewardFunction | None:
        return load_reward(self.reward) if self.reward else None


class RivalRun(Struct, frozen=True):
    steps: list[Step]
    departure_ratio: float | None = None
    """The share of the decisions that were not the planner's first choice."""


class _Stalled(BaseException):
    """Not an Exception, which a policy might catch."""


class Player:
    """Asks a policy for plans as the daemon does, but lets none of its failures pass."""

    def __init__(self, entrant: Entrant, cluster: SteppedCluster, policy: Policy) -> None:
        self._entrant = entrant
        self._cluster = cluster
        self._policy = policy
        self._planner = Planner(TUNINGS[entrant.tuning])
        self._departures: list[bool] = []

    def play(self, duration_s: float) -> RivalRun:
        steps = list(run_episode(self._cluster, self._decide, duration_s, self._entrant.own_reward))
        return RivalRun(steps, statistics.fmean(self._departures) if self._departures else None)

    def _decide(self, observation: Observation) -> Plan:
        entrant = self._entrant
        observation = replace(observation, pin=_pin(entrant, observation))
        self._planner.observe(observation)
        if entrant.policy == "foresight" and isinstance(self._cluster, SimulatedCluster):
            self._planner.foresee(links=self._cluster.coming_links(self._cluster.scenario.period_s))
        if is_user_policy(entrant.policy):
            with _blamed_on(entrant.policy):
                plan = checked_plan(self._policy.decide(observation, self._planner), observation)
        else:
            plan = self._policy.decide(observation, self._planner)
        if entrant.policy == "dqn" or is_user_policy(entrant.policy):
            self._departures.append(plan != self._planner.shortlist()[0].plan)
        return Plan(plan.routes) if entrant.only == "split" else plan


def player_for(entrant: Entrant, cluster: SteppedCluster, seed: int) -> Player:
    """Let it play on the main thread, where a signal can interrupt a user's policy that stalls."""
    if entrant.policy == "untrained":
        return Player(entrant, cluster, UntrainedPolicy(seed))
    name = "planner" if entrant.policy == "foresight" else entrant.policy
    policy = load_policy(name, seed=seed, checkpoint=entrant.checkpoint)
    return Player(entrant, cluster, policy)


def simulate(entrant: Entrant, scenario: Scenario, seed: int) -> RivalRun:
    if entrant.policy == "static":
        return RivalRun(best_static_run(scenario, seed, entrant.own_reward))
    if entrant.policy == "fixed":
        return _best_split_in_hindsight(entrant, scenario, seed)
    return player_for(entrant, SimulatedCluster(scenario, seed), seed).play(scenario.duration_s)


def _pin(entrant: Entrant, observation: Observation) -> Pin:
    if entrant.only == "clocks":
        return Pin(routes=(Route.whole(observation.head, observation.profile.block_count),))
    return Pin(frequency_khz=ABOVE_EVERY_LEVEL_KHZ) if entrant.only == "split" else Pin()


@contextlib.contextmanager
def _blamed_on(policy: str) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Stalled

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, STALLED_AFTER_S)
    try:
        yield
    except _Stalled:
        raise PlacerdError(f"{policy} gave no plan within {STALLED_AFTER_S:g} s") from None
    except (Exception, SystemExit) as error:
        raise PlacerdError(f"{policy} failed: {type(error).__name__}: {error}") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _best_split_in_hindsight(entrant: Entrant, scenario: Scenario, seed: int) -> RivalRun:
    """Run every split on every peer. The best then runs again, free to change codec and peer."""

    def held(route: Route) -> RivalRun:
        cluster, plan = SimulatedCluster(scenario, seed), Plan((route,))
        steps = run_episode(cluster, lambda _: plan, scenario.duration_s, entrant.own_reward)
        return RivalRun(list(steps))

    def merit(run: RivalRun) -> float:
        return summarise(run.steps).merit(scenario.goal.objective)

    best = max(map(held, _single_cuts(SimulatedCluster(scenario, seed))), key=merit)
    player = Player(entrant, SimulatedCluster(scenario, seed), FixedPolicy(best.steps[0].split))
    return max(best, player.play(scenario.duration_s), key=merit)


def _single_cuts(cluster: SimulatedCluster) -> Iterator[Route]:
    """Each with the codec that suits its link's mean rate over the whole run."""
    observation = cluster.observe()
    head, block_count = observation.head, observation.profile.block_count
    planner = Planner()
    planner.observe(observation)
    planner.foresee(links=cluster.coming_links(cluster.scenario.duration_s))

    yield Route.whole(head, block_count)
    for peer in list(observation.nodes)[1:]:
        for split in worthwhile_cuts(observation.profile)[:-1]:
            codecs = usable_codecs(observation, split)
            routes = (Route.cut(head, peer, split, block_count, codec) for codec in codecs)
            if allowed := [route for route in routes if routes_can_run((route,), observation)]:
                yield max(allowed, key=lambda route: planner.assess(Plan((route,))).reward_now)
