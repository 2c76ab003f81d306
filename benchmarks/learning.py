"""Learning on the device, simulated: what 30 minutes of it gain, and what they cost elsewhere.

Each run is paired with its rivals' on the same scenario and seed. The rivals are planners that are
offered every plan that the DQN is. `during` covers the learning itself, exploration and trials
included; `after` covers the minutes that follow, in which learning goes on as in the daemon.
"""

import argparse
import statistics

import numpy as np

from placerd.agents.actions import actions, firmware_throttles, with_lower_clocks
from placerd.agents.checkpoint import SHIPPED_WEIGHTS, read_checkpoint
from placerd.agents.dqn import DqnPolicy
from placerd.agents.online.online import OnlinePolicy
from placerd.agents.training.trainer import LessonTaker
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.simulation.held_out import evaluation_scenarios, unmodelled_scenarios
from placerd.simulation.scenarios import OBJECTIVES
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise


class BestScore:
    """Of the plans that the DQN is offered, the one that the cost model scores highest."""

    def decide(self, observation, planner):
        return max(actions(observation, planner), key=lambda candidate: candidate.score).plan


class StepDownRule:
    """Takes the lower clocks each time that firmware starts to throttle, and never goes back up.

    It is the rule that an operator would write on seeing under-voltage, and it learns nothing.
    """

    def __init__(self):
        self._ceilings_khz = {}
        self._throttled = False

    def decide(self, observation, planner):
        plan = self._capped(planner.shortlist()[0].plan)
        was_throttled, self._throttled = self._throttled, firmware_throttles(observation)
        if self._throttled and not was_throttled:
            plan = with_lower_clocks(plan, observation)
            self._ceilings_khz |= plan.clocks
        return plan

    def _capped(self, plan):
        clocks = {
            node: {
                domain: min(khz, self._ceilings_khz.get(node, levels)[domain])
                for domain, khz in levels.items()
            }
            for node, levels in plan.clocks.items()
        }
        return Plan(plan.routes, clocks)


RIVALS = {"best score": BestScore, "step-down rule": StepDownRule}


def learning_policy(seed):
    rng = np.random.default_rng(seed)
    return OnlinePolicy(read_checkpoint(SHIPPED_WEIGHTS), LessonTaker(rng), rng)


def merits(policy, scenario, seed, durations_s):
    cluster, planner = SimulatedCluster(scenario, seed), Planner()

    def decide(observation):
        planner.observe(observation)
        return policy.decide(observation, planner)

    summaries = (summarise(list(run_episode(cluster, decide, s))) for s in durations_s)
    return np.array([summary.merit(scenario.goal.objective) for summary in summaries])


def lead_percent(policy, rival, scenario, seed, durations_s):
    ours, theirs = (merits(each, scenario, seed, durations_s) for each in (policy, rival))
    return 100 * (ours / theirs - 1)


def spread(values):
    return f"{statistics.fmean(values):+5.1f}% ({min(values):+.1f} to {max(values):+.1f})"


def report_unmodelled(name, seeds, learning_s):
    def by_seed(make_policy):
        durations_s = (learning_s, learning_s / 3)
        runs = ((make_policy(seed), unmodelled_scenarios(seed)[name], seed) for seed in seeds)
        return np.array([merits(*run, durations_s) for run in runs])

    print(f"Frames/s on {name}: the mean lead (and the range) over the seeds", flush=True)
    ours = by_seed(learning_policy)
    for label, rival in RIVALS.items():
        during, after = 100 * (ours / by_seed(lambda _, rival=rival: rival()) - 1).T
        print(f"  over {label:14} during {spread(during)}   after {spread(after)}", flush=True)


def report_elsewhere(seeds, learning_s):
    print("Against the DQN with learning off, on one held-out scenario for each seed")
    for offset, objective in enumerate(OBJECTIVES):
        leads = []
        for seed in seeds:
            scenarios = evaluation_scenarios(objective, seed)
            scenario = scenarios[(seed + offset) % len(scenarios)]
            policies = (learning_policy(seed), DqnPolicy())
            leads.extend(lead_percent(*policies, scenario, seed, (learning_s,)))
        print(f"  {objective:14} during {spread(leads)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", choices=("unmodelled", "elsewhere", *unmodelled_scenarios()))
    arguments = parser.parse_args()
    seeds, learning_s = range(arguments.seeds), 60 * arguments.minutes
    for name in unmodelled_scenarios():
        if arguments.only in (None, "unmodelled", name):
            report_unmodelled(name, seeds, learning_s)
    if arguments.only in (None, "elsewhere"):
        report_elsewhere(seeds, learning_s)


if __name__ == "__main__":
    main()
