"""What players that know more than a daemon could gain where the agent falls short, simulated.

Each figure is over the planner at its default tuning, on the same runs. None is an upper bound.
"""

import itertools
import statistics

from msgspec.structs import replace

from placerd.core.plan import Pin
from placerd.core.planner import Planner
from placerd.simulation.held_out import evaluation_scenarios, unmodelled_scenarios
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise

SEEDS = range(5)
# A link that loses more than this in one period has dropped out. Jitter is far smaller.
DROPOUT_RATIO = 0.25
# Long enough for the enclosure to have warmed up for most of it.
UNMODELLED_S = 600.0


def merit(scenario, seed, *, seer=None, pin=None):
    cluster, planner = SimulatedCluster(scenario, seed), Planner()
    see = seer and seer(cluster)

    def decide(observation):
        planner.observe(replace(observation, pin=pin or Pin()))
        if see:
            planner.foresee(links=see())
        return planner.shortlist()[0].plan

    steps = list(run_episode(cluster, decide, scenario.duration_s))
    return summarise(steps).merit(scenario.goal.objective)


def foresight(cluster):
    return lambda: cluster.coming_links(cluster.scenario.period_s)


def foresight_but_for_dropouts(cluster):
    """Knows every rate to come, the end of a dropout included, but not its first period."""
    see, latest = foresight(cluster), {}

    def unless_dropping(link):
        pair = (link.sender, link.receiver)
        before, latest[pair] = latest.get(pair, link), link
        drops = link.bandwidth_bytes_per_s < DROPOUT_RATIO * before.bandwidth_bytes_per_s
        return before if drops else link

    return lambda: [unless_dropping(link) for link in see()]


def report(label, ratios):
    print(f"  {label:48} {100 * (statistics.geometric_mean(ratios) - 1):+5.1f}%", flush=True)


def report_seers(runs, seers):
    planned = [merit(*run) for run in runs]
    for seer in seers:
        ratios = [merit(*run, seer=seer) / own for run, own in zip(runs, planned, strict=True)]
        report(seer.__name__.replace("_", " "), ratios)


def report_best_clocks(scenario):
    """The boards are alike, so only levels that are at most one apart are tried."""
    names = [node.name for node in scenario.nodes]
    (domain,) = scenario.nodes[0].kind.spec(has_cpufreq=True).domains
    levels_khz = domain.frequencies_khz
    pairs = [*zip(levels_khz, levels_khz, strict=True), *itertools.pairwise(levels_khz)]
    pins = (
        Pin(clocks={name: {domain.name: khz} for name, khz in zip(names, pair, strict=True)})
        for pair in pairs
    )
    best = max(merit(scenario, 0, pin=pin) for pin in pins)
    report("the best constant clocks in hindsight, one seed", [best / merit(scenario, 0)])


def unmodelled(name, seed):
    return replace(unmodelled_scenarios(seed)[name], duration_s=UNMODELLED_S)


def main():
    print("Latency, on the held-out scenarios")
    runs = [(each, seed) for seed in SEEDS for each in evaluation_scenarios("latency", seed)]
    report_seers(runs, (foresight, foresight_but_for_dropouts))
    print("Frames/s, on a link that fades on a schedule")
    report_seers([(unmodelled("fading-link", seed), seed) for seed in SEEDS], (foresight,))
    print("Frames/s, of two boards in one enclosure")
    report_best_clocks(unmodelled("enclosure", 0))


if __name__ == "__main__":
    main()
