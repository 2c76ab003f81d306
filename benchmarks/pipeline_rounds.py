"""Rates from interleaved rounds, and their ratios with intervals."""

import itertools
import random
import statistics
import time

import numpy as np

from placerd.pipeline import Client

RESAMPLES = 4000


def client_fps(socket, frames, *, seconds, warm_up_s=0.3):
    """The steady rate at which a head takes frames from a client that never runs out.

    Once the routes are full, a frame sets out only as another comes back. Counting those is
    steadier than counting results, which come in clumps when they wait for their turn.
    """
    taken_s = []

    def source():
        start_s = time.perf_counter() + warm_up_s
        for frame in itertools.cycle(frames):
            if (now_s := time.perf_counter()) > start_s:
                taken_s.append(now_s)
            if len(taken_s) > 2 and now_s > start_s + seconds:
                return
            yield frame

    with Client(socket, timeout_s=None) as client:
        for _ in client.stream(source()):
            pass
    return (len(taken_s) - 1) / (taken_s[-1] - taken_s[0])


def interleave(contenders, rounds):
    """Each contender's rates, by name. Every round runs them all, in a new order."""
    rng, rates = random.Random(0), {name: [] for name in contenders}
    for _ in range(rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            rates[name].append(contenders[name]())
    for name, figures in rates.items():
        print(f"  {name:<44} {statistics.mean(figures):7.1f} frames/s", flush=True)
    return rates


def compare(rates, ours, theirs, *, target):
    """Print the ratio of two mean rates, with its 95% interval from resampling the rounds."""
    above, below = np.array(rates[ours]), np.array(rates[theirs])
    picks = np.random.default_rng(0).integers(len(above), size=(RESAMPLES, len(above)))
    low, high = np.percentile(above[picks].mean(1) / below[picks].mean(1), [2.5, 97.5])
    ratio = above.mean() / below.mean()
    figure = f"{ours} / {theirs} = {ratio:.2f} ({low:.2f} to {high:.2f}), target {target}"
    return verdict(figure, ratio >= target)


def verdict(figure, met):
    print(f"  {'met   ' if met else 'MISSED'} {figure}", flush=True)
    return met
