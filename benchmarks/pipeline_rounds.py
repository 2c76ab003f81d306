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


def client_cpu_s(socket, frames, *, count=100):
    """What one frame costs the client's own process."""
    with Client(socket, timeout_s=None) as client:
        started_s = time.process_time()
        for _ in client.stream(itertools.islice(itertools.cycle(frames), count)):
            pass
        return (time.process_time() - started_s) / count


def interleave(contenders, rounds):
    """Each contender's rates, by name. Every round runs them all, in a new order."""
    rng, rates = random.Random(0), {name: [] for name in contenders}
    for _ in range(rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            rates[name].append(contenders[name]())
    for name, figures in rates.items():
        print(f"  {name:<44} {statistics.mean(figures):7.1f} frames/s", flush=True)
    return rates


def _ratio(rates, ours, theirs):
    """Of two mean rates, and as text with its 95% interval from resampling the rounds."""
    above, below = np.array(rates[ours]), np.array(rates[theirs])
    picks = np.random.default_rng(0).integers(len(above), size=(RESAMPLES, len(above)))
    low, high = np.percentile(above[picks].mean(1) / below[picks].mean(1), [2.5, 97.5])
    ratio = above.mean() / below.mean()
    return ratio, f"{ours} / {theirs} = {ratio:.3f} ({low:.3f} to {high:.3f})"


def compare(rates, ours, theirs, *, target):
    ratio, text = _ratio(rates, ours, theirs)
    return verdict(f"{text}, target {target}", ratio >= target)


def compare_with_client(rates, ours, theirs, *, client_s, cores, target):
    """Compare twice: with a rival that has no client, and with one that pays for ours."""
    charged = f"{theirs} paying the client's {1000 * client_s:.2f} ms"
    rates = rates | {charged: [1 / (1 / fps + client_s / cores) for fps in rates[theirs]]}
    print(f"         {_ratio(rates, ours, theirs)[1]}")
    return compare(rates, ours, charged, target=target)


def run_parts(parts, options):
    """Run those that `options.parts` names. Returns the exit status: 1 if a target was missed."""
    verdicts = []
    for name in options.parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        verdicts += parts[name](options)
    return int(not all(verdicts))


def verdict(figure, met):
    print(f"  {'met   ' if met else 'MISSED'} {figure}", flush=True)
    return met
