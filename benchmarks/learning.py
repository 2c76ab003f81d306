"""Learning on the device, simulated: what 30 minutes of it gain, and what they cost elsewhere.

Each run is paired with one of the planner on the same scenario and seed. `during` covers the
learning itself, exploration and trials included; `after` covers the minutes that follow, in which
learning goes on as it would in the daemon.
"""

import argparse
import statistics

import numpy as np

from placerd.agents.checkpoint import SHIPPED_WEIGHTS, read_checkpoint
from placerd.agents.classic import PlannerPolicy
from placerd.agents.dqn import DqnPolicy
from placerd.agents.online.online import OnlinePolicy
from placerd.agents.training.trainer import LessonTaker
from placerd.core.planner import Planner
from placerd.simulation.held_out import evaluation_scenarios, unmodelled_scenarios
from placerd.simulation.scenarios import OBJECTIVES
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise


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


def report_unmodelled(seeds, learning_s):
    print("Against the planner: the mean (and the range) over the seeds")
    means = []
    for name in unmodelled_scenarios():
        during, after = zip(
            *(
                lead_percent(
                    learning_policy(seed),
                    PlannerPolicy(),
                    unmodelled_scenarios(seed)[name],
                    seed,
                    (learning_s, learning_s / 3),
                )
                for seed in seeds
            ),
            strict=True,
        )
        means.append(statistics.fmean(after))
        print(f"  {name:14} during {spread(during)}   after {spread(after)}", flush=True)
    print(f"  {'mean':14} after {statistics.fmean(means):+5.1f}%")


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
    parser.add_argument("--only", choices=("unmodelled", "elsewhere"))
    arguments = parser.parse_args()
    seeds, learning_s = range(arguments.seeds), 60 * arguments.minutes
    if arguments.only != "elsewhere":
        report_unmodelled(seeds, learning_s)
    if arguments.only != "unmodelled":
        report_elsewhere(seeds, learning_s)


if __name__ == "__main__":
    main()
