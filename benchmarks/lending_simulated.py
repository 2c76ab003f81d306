"""Simulated: four Pi 5s with a bursty camera each, lending to each other, and apart under ondemand.

Each board has its own model and one of the held-out scenes, whose peak is 1.5 times what the board
does alone. Both sides see the same frames.
"""

import argparse

import numpy as np

from placerd.simulation.evaluation.lending import apart, camera_boards, lending

OBJECTIVES = ("throughput", "latency", "energy")


def totals(outcomes):
    """The share of the frames that were dropped, and the watts of all boards."""
    offered_fps = sum(outcome.wanted_fps for outcome in outcomes)
    dropped_fps = sum(outcome.dropped_fps for outcome in outcomes)
    return dropped_fps / offered_fps, sum(outcome.power_w for outcome in outcomes)


def show(label, runs, rival_runs):
    (dropped, watts), (rival_dropped, _) = np.transpose(runs), np.transpose(rival_runs)
    ratios = dropped / rival_dropped
    print(
        f"{label:22}{dropped.mean():9.2%}{dropped.sum() / rival_dropped.sum():9.2f}"
        f" ({ratios.min():.2f} to {ratios.max():.2f}){watts.mean():7.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--policy", default="dqn")
    parser.add_argument("--objectives", nargs="+", choices=OBJECTIVES, default=OBJECTIVES)
    options = parser.parse_args()
    seeds, seconds = range(options.seeds), options.seconds

    print(f"{'':22}{'dropped':>9}{'over apart (by seed)':>24}{'watts':>7}")
    rival = [totals(apart(camera_boards("throughput", seed), seed, seconds)) for seed in seeds]
    show("apart, ondemand", rival, rival)
    for objective in options.objectives:
        runs = [
            totals(lending(camera_boards(objective, seed), seed, seconds, options.policy))
            for seed in seeds
        ]
        show(f"lending, {objective}", runs, rival)


if __name__ == "__main__":
    main()
