"""A bursty camera on two real daemons with emulated boards: frames delivered, and plan changes.

`bursts` alternates `deal` with the DQN under each objective, on the same load. `settling` counts
how often the plan changes while the head is idle, and then while its load is steady.
"""

import argparse
import collections
import contextlib
import itertools
import os
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.pipeline_rounds import client_fps
from placerd.daemon.commands.control_socket import request
from placerd.demo.resnet import build_resnet18
from placerd.demo.rig.node import DemoNode
from placerd.pipeline import Client
from placerd.pipeline.source.frames import SourceError, newest
from placerd.simulation.traces import Trace
from tests.support.broker import Mosquitto
from tests.support.waiting import wait_for

FRAME = {"input": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
# Over what the head does alone.
QUIET_RATIO = 0.15
QUIET_S, BURST_S = 5.0, 3.0
SETTLING_S = 25.0
POLL_S = 0.2


@contextlib.contextmanager
def two_boards():
    """A head and a peer, at default settings but for one thread each. Yields the head."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="placerd-")))
        broker = stack.enter_context(Mosquitto(folder))
        (folder / "key").touch(0o600)
        (folder / "key").write_text(secrets.token_hex(32))
        model = str(build_resnet18(folder / "resnet18.onnx", pretrained=False))

        def start(name, **pipeline):
            sections = {
                "pipeline": {"threads": 1, **pipeline},
                "cluster": {"key_file": str(folder / "key"), "listen": "127.0.0.1:0"},
                "mqtt": {"host": broker.host, "port": broker.port},
                "metrics": {"listen": None},
            }
            node = DemoNode(folder / name, sections, time_constant_s=80.0)
            return stack.enter_context(node.running())

        head, peer = start("head", model=model), start("peer")

        def has_peer():
            seen = peer.status() and head.status() and head.observation()
            return seen and len(seen.nodes) == 2

        wait_for(has_peer, timeout_s=180, period_s=POLL_S)
        for node, core in zip((head, peer), itertools.cycle(sorted(os.sched_getaffinity(0)))):
            for thread in Path(f"/proc/{node.status().worker_pid}/task").iterdir():
                os.sched_setaffinity(int(thread.name), {core})
        yield head


def use(head, policy, objective):
    command = {"command": "set", "policy": policy, "objective": objective}
    reply = request(head.config_path.with_name("control.sock"), command)
    assert reply["ok"], reply


def camera(load, seconds, on_frame):
    """Each frame's time of arrival, as it arrives."""
    started_s, due = time.monotonic(), 0.5
    for offset_s in np.arange(0, seconds, 0.001):
        due += 0.001 * load.at(offset_s)
        if due >= 1:
            due -= 1
            time.sleep(max(0.0, started_s + offset_s - time.monotonic()))
            on_frame()
            yield time.monotonic()


def play(head, load, seconds, on_result=lambda: None):
    """Frames offered, and the latency of each delivered one. It drops as a live source does."""
    offered, arrivals_s, latencies_s = itertools.count(), collections.deque(), []

    def frames():
        with contextlib.suppress(SourceError):
            for arrival_s in newest(camera(load, seconds, offered.__next__), lambda: None):
                arrivals_s.append(arrival_s)
                yield FRAME

    with Client(str(head.frame_socket)) as client:
        for _ in client.stream(frames()):
            latencies_s.append(time.monotonic() - arrivals_s.popleft())
            on_result()
    return next(offered), latencies_s


def report_bursts(head, alone_fps, arguments):
    rates = (QUIET_RATIO * alone_fps, arguments.peak * alone_fps, QUIET_RATIO * alone_fps)
    load = Trace((0.0, QUIET_S - 1, QUIET_S - 1 + BURST_S), rates, QUIET_S + BURST_S)
    entrants = [("deal", "throughput"), *(("dqn", each) for each in arguments.objectives)]
    runs = collections.defaultdict(list)
    for number in range(arguments.rounds):
        for entrant in entrants[:: -1 if number % 2 else 1]:
            use(head, *entrant)
            runs[entrant].append(play(head, load, load.length_s))

    def delivered(entrant):
        return sum(len(each) for _, each in runs[entrant]) / sum(n for n, _ in runs[entrant])

    for entrant in entrants:
        p95_ms = 1000 * statistics.quantiles([s for _, run in runs[entrant] for s in run], n=20)[-1]
        print(
            f"{' for '.join(entrant):20} delivered {delivered(entrant):.1%}, "
            f"{delivered(entrant) / delivered(entrants[0]):.3f} of deal's; p95 {p95_ms:.0f} ms"
        )


class PlanWatch:
    """Counts changes of routes, shares or clocks, from `SETTLING_S` after it is made."""

    def __init__(self, head):
        self.changes = 0
        self._head, self._plan = head, None
        self._counts_from_s = time.monotonic() + SETTLING_S
        self._looked_s = 0.0

    def look(self):
        if (now_s := time.monotonic()) - self._looked_s >= POLL_S:
            self._looked_s, before, self._plan = now_s, self._plan, self._head.observation().plan
            self.changes += now_s > self._counts_from_s and self._plan != before


def report_settling(head, alone_fps, arguments):
    seconds = SETTLING_S + arguments.seconds
    for objective in arguments.objectives:
        use(head, "dqn", objective)
        idle = PlanWatch(head)
        for _ in range(round(seconds / POLL_S)):
            time.sleep(POLL_S)
            idle.look()
        steady = PlanWatch(head)
        play(head, Trace.constant(arguments.steady * alone_fps), seconds, steady.look)
        print(
            f"dqn for {objective}: in {arguments.seconds:g} s the plan changed "
            f"{idle.changes} times idle, and {steady.changes} times under a steady load",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=("bursts", "settling"))
    parser.add_argument("--objectives", nargs="+", default=("throughput", "latency", "energy"))
    parser.add_argument("--peak", type=float, default=1.5, help="over what the head does alone")
    parser.add_argument("--steady", type=float, default=0.7, help="likewise, for `settling`")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=120, help="to watch a settled plan for")
    arguments = parser.parse_args()
    with two_boards() as head:
        use(head, "local", "throughput")
        alone_fps = client_fps(str(head.frame_socket), [FRAME], seconds=2, warm_up_s=1.5)
        print(f"The head alone does {alone_fps:.1f} frames/s (emulated boards)", flush=True)
        for part in arguments.parts:
            {"bursts": report_bursts, "settling": report_settling}[part](head, alone_fps, arguments)


if __name__ == "__main__":
    main()
