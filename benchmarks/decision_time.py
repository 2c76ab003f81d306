"""CPU time of one whole decision: calibration, plan search, the policy and the check of its plan.

    python -m benchmarks.decision_time

The observations come from simulated clusters, whose own time is not counted.
"""

import time

import click
import numpy as np

from placerd.core.planner import Planner
from placerd.daemon.planning.policy_host import PolicyHost
from placerd.simulation.scenarios import OBJECTIVES, training_scenario
from placerd.simulation.simulator.cluster import SimulatedCluster


def decision_times_ms(policy: str, node_count: int, seed: int, steps: int) -> list[float]:
    objective = OBJECTIVES[seed % len(OBJECTIVES)]
    rng = np.random.default_rng(seed)
    scenario = training_scenario(rng, objective=objective, node_count=node_count)
    cluster, planner, host = SimulatedCluster(scenario, seed), Planner(), PolicyHost(policy)
    times_ms = []
    for _ in range(steps):
        observation = cluster.observe()
        started_s = time.thread_time()
        planner.observe(observation)
        plan = host.decide(observation, planner)
        times_ms.append(1000 * (time.thread_time() - started_s))
        if host.problems:
            raise click.ClickException(str(host.problems[0]))
        cluster.step(plan)
    return times_ms


@click.command()
@click.option("--scenarios", default=15, show_default=True)
@click.option("--steps", default=60, show_default=True)
def main(scenarios: int, steps: int) -> None:
    click.echo("policy   nodes  median ms  mean ms  99th percentile ms")
    for policy in ("planner", "dqn"):
        for node_count in (2, 4, 8):
            times_ms = [decision_times_ms(policy, node_count, s, steps) for s in range(scenarios)]
            median, slow = np.percentile(times_ms, (50, 99))
            click.echo(
                f"{policy:8} {node_count:5} {median:10.2f} {np.mean(times_ms):8.2f} {slow:19.2f}"
            )


if __name__ == "__main__":
    main()
