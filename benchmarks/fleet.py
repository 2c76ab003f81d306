"""How soon many heads settle on who serves whom, and what a crowded broker costs a head."""

import argparse
import threading
import time
from collections import Counter

import msgspec
import psutil

from placerd.core.signing import Signer
from placerd.daemon.mqtt.protocol import Announcement, Stamp
from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for

STABLE_S = 20
DEFAULT_PERIOD = {"period_s": 1.0}


def settle(head_count, peer_count):
    """Every daemon is real. The broker starts last, so that all of them meet at once."""
    with Cluster() as cluster:
        cluster.broker.stop()
        pipeline = {"model": tiny_cnn(cluster.folder / "tiny.onnx")}
        heads, peers = [], []
        for number in range(head_count):
            heads.append(cluster.node(f"h{number}", pipeline=pipeline, control=DEFAULT_PERIOD))
            heads[-1].wait_until(lambda status: status["plan"])
        for number in range(peer_count):
            peers.append(cluster.node(f"p{number}", control=DEFAULT_PERIOD))
            peers[-1].wait_until()

        cluster.broker.start()
        started_s = changed_s = time.monotonic()
        serving = None
        while time.monotonic() - changed_s < STABLE_S and time.monotonic() - started_s < 180:
            if (
                now := [{g["head"] for g in node.status()["guests"]} for node in (*heads, *peers)]
            ) != serving:
                serving, changed_s = now, time.monotonic()
            time.sleep(0.25)
        held = Counter(head for guests in serving for head in guests)
        usable = sum(peer["usable"] for head in heads for peer in head.status()["peers"])
    print(f"{head_count} heads and {peer_count} peers: last change {changed_s - started_s:.1f} s")
    print(f"  after the broker started; peers per head {sorted(held[h.name] for h in heads)},")
    print(f"  guests per node {sorted(map(len, serving))}, {usable} leases ready for frames")


def crowd(node_count, seconds=30):
    """One real head and seven real peers. The other nodes are only announcements."""
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        model, names = tiny_cnn(cluster.folder / "tiny.onnx"), [f"p{n}" for n in range(7)]
        head = cluster.node("head", pipeline={"model": model}, control=DEFAULT_PERIOD)
        for name in names:
            cluster.node(name, control=DEFAULT_PERIOD)
        head.wait_for_peers(*names, timeout_s=180)
        stopping = threading.Event()
        extras = threading.Thread(target=_announce, args=(cluster, mqtt, node_count - 8, stopping))
        extras.start()
        try:
            head.wait_until(lambda status: len(status["peers"]) == node_count - 1)
            with Load(head.socket, model, frames_per_s=20):
                _measure(head, mqtt, node_count, seconds)
        finally:
            stopping.set()
            extras.join()


def _announce(cluster, mqtt, count, stopping):
    signer, topic = Signer(cluster.key_file.read_bytes()), "placerd/default/p0/announce"
    real = signer.open(topic, wait_for(lambda: mqtt.payloads(topic))[0], Announcement)
    uptime_ms = 0
    while not stopping.wait(1):
        uptime_ms += 1000
        for number in range(count):
            topic, stamp = f"placerd/default/x{number}/announce", Stamp(f"x{number}", uptime_ms)
            extra = msgspec.structs.replace(real, stamp=stamp, following=None, guests=())
            mqtt.client.publish(topic, signer.seal(topic, extra))


def _measure(head, mqtt, node_count, seconds):
    control = psutil.Process(head.process.pid)
    control.cpu_percent()
    before, first = head.metrics(), len(mqtt.messages)
    time.sleep(seconds)
    after, cpu_percent, messages = head.metrics(), control.cpu_percent(), mqtt.messages[first:]

    def grown(*key):
        return after[key] - before[key]

    def kilobytes_per_s(ending):
        return sum(len(m.payload) for m in messages if m.topic.endswith(ending)) / seconds / 1000

    decisions = grown("placerd_decision_duration_seconds_count")
    decision_ms = 1000 * grown("placerd_decision_duration_seconds_sum") / decisions
    overruns = grown("placerd_tick_overruns_total", ("loop", "agent"))
    print(
        f"{node_count} nodes: {decisions:.0f} decisions in {seconds} s, {decision_ms:.1f} ms each,"
    )
    print(f"  {overruns:.0f} ticks missed, control process at {cpu_percent:.1f}% of a core")
    print(f"  each node receives {kilobytes_per_s('/announce'):.0f} kB/s of announcements")
    print(f"  a peer sends {kilobytes_per_s('/p0/announce'):.1f} kB/s of announcements, ", end="")
    print(f"{kilobytes_per_s('/p0/state'):.1f} of state")
    print(f"  a head adds {kilobytes_per_s('/plan'):.1f} kB/s of offers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=10)
    parser.add_argument("--peers", type=int, default=20)
    parser.add_argument("--nodes", type=int, default=100)
    arguments = parser.parse_args()
    settle(arguments.heads, arguments.peers)
    crowd(arguments.nodes)
