"""Whether memory, threads, descriptors and metric series stay flat under frames and commands."""

import argparse
import itertools
import sys
import time

import psutil

from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for

FRAMES_PER_S = 300
COMMANDS_PER_S = 10
SAMPLE_PERIOD_S = 10
# The allowed growth of each quantity's peak, from the run's second fifth to its last.
ALLOWED_GROWTH = {"MB": 3, "threads": 2, "descriptors": 2, "series": 0}

COMMANDS = [
    *({"command": "pin", "split": split, "frequency_mhz": 900 + 100 * split} for split in range(5)),
    {"command": "status"},
    {"command": "pause"},
    {"command": "resume"},
    {"command": "set", "objective": "latency"},
    {"command": "unpin"},
    {"command": "set", "objective": "throughput"},
    {"command": "no such command"},
    {"command": "reload"},
]


def sample(nodes):
    values = {}
    for node in nodes:
        pids = {"control": node.process.pid, "worker": node.status()["worker_pid"]}
        for role, pid in pids.items():
            process, name = psutil.Process(pid), f"{node.name} {role}"
            values[name, "MB"] = process.memory_info().rss / 1e6
            values[name, "threads"] = process.num_threads()
            values[name, "descriptors"] = process.num_fds()
        values[node.name, "series"] = len(node.metrics())
    return values


def soak(seconds):
    with Cluster() as cluster, Listener(cluster.broker, "placerd/+/head/reply") as mqtt:
        model = tiny_cnn(cluster.folder / "tiny.onnx")
        head, peer = cluster.node("head", pipeline={"model": model}), cluster.node("peer")
        head.wait_for_peers("peer")
        samples, started_s = [], time.monotonic()
        with Load(head.socket, model, frames_per_s=FRAMES_PER_S) as load:
            commands = itertools.islice(itertools.cycle(COMMANDS), seconds * COMMANDS_PER_S)
            for number, command in enumerate(commands):
                time.sleep(max(0, started_s + number / COMMANDS_PER_S - time.monotonic()))
                mqtt.publish("placerd/default/head/command", command | {"id": number})
                if number % (SAMPLE_PERIOD_S * COMMANDS_PER_S) == 0:
                    samples.append(sample([head, peer]))
        wait_for(lambda: len(mqtt.messages) > number, what="a reply to each command")
        rate = load.right / (time.monotonic() - started_s)
        print(f"{load.right} frames at {rate:.0f}/s, all right; ", end="")
        print(f"{len(mqtt.messages)} replies to {number + 1} commands; ", end="")
        print(f"{head.metrics()['placerd_resplits_total',]:.0f} re-splits")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    samples = soak(60 * parser.parse_args().minutes)
    fifth, grown = len(samples) // 5, False
    for name, unit in samples[0]:
        early = max(each[name, unit] for each in samples[fifth : 2 * fifth])
        late = max(each[name, unit] for each in samples[-fifth:])
        grew = late - early > ALLOWED_GROWTH[unit]
        grown |= grew
        print(f"{name:14}{unit:12}{early:8.1f} -> {late:6.1f}{'  GREW' if grew else ''}")
    sys.exit(grown)


if __name__ == "__main__":
    main()
