"""Faults among two heads that lend to each other, and a peer of release 0.1.0.

The heads' models have the same shapes and different weights, so an answer from the wrong one is a
wrong answer.
"""

import contextlib
import itertools
import os
import random
import time

import pytest

from tests.chaos.rig import HEAD, PEERS, Rig
from tests.chaos.test_chaos import FRAMES_PER_S, FRESH_FRAMES, PINS, route
from tests.compat.versions import present, release
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for

SECOND_HEAD, OLD_PEER = PEERS
HEADS, ANY_NODE = (HEAD, SECOND_HEAD), (HEAD, *PEERS)
VICTIMS = {
    "worker_killed": HEADS,
    "peer_killed": PEERS,
    "partition": ANY_NODE,
    "flood": HEADS,
    "broker_killed": ("broker",),
    "worker_frozen": ANY_NODE,
    "lending_stopped": HEADS,
    "peer_frozen": PEERS,
    "deaf": ANY_NODE,
    "mute": ANY_NODE,
    "packet_loss": ("all",),
    "peers_parted": ("peers",),
    "stored_model_damaged": HEADS,
    "reload_flood": HEADS,
}
SECOND_PINS = (
    [route(1, (HEAD, 0, 4))],
    [route(1, (SECOND_HEAD, 0, 1), (HEAD, 1, 4))],
    [route(0.5, (SECOND_HEAD, 0, 4)), route(0.5, (SECOND_HEAD, 0, 2), (HEAD, 2, 4))],
)


class LendingRig(Rig):
    def version_of(self, name):
        return release() if name == OLD_PEER else present()

    def sections_of(self, name):
        self.second_model = self.cluster.folder / "second.onnx"
        if name != SECOND_HEAD:
            return {"pipeline": {"model": self.model if name == HEAD else None}}
        # The old peer takes only one head.
        model, peers = tiny_cnn(self.second_model, seed=2), [HEAD]
        return {"pipeline": {"model": model}, "cluster": {"peers": peers}}

    def flood(self, name):
        """The head needs all of its board, and hands its guest's frames back."""
        node = self.nodes[name]
        node.command("unpin")
        with Load(node.socket, self.model if name == HEAD else self.second_model):
            yield

    def lending_stopped(self, name):
        node = self.nodes[name]
        node.configure(cluster={"lend": False})
        node.command("reload")
        yield
        node.configure(cluster={"lend": True})
        node.command("reload")


def set_all_to_work(rig, rng):
    """Wait until frames of each head come back from each of its peers."""
    for name, peers, pins in ((HEAD, PEERS, PINS), (SECOND_HEAD, (HEAD,), SECOND_PINS)):
        head, routes = rig.nodes[name], rng.choice(pins)

        def is_helped(head=head, peers=peers, routes=routes):
            head.wait_for_peers(*peers)
            with contextlib.suppress(AssertionError):  # A peer may have left again.
                head.command("pin", routes=routes)
                stages = head.command("observe")["traffic"]["stages"]
                return {stage["node"] for stage in stages} >= set(peers)
            return False

        wait_for(is_helped, what=f"help for {name}", period_s=0.5)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_no_frame_is_lost_and_none_is_answered_by_the_other_model():
    count = int(os.environ.get("FAULTS", 3 * len(VICTIMS)))
    rng = random.Random(int(os.environ.get("SEED", "1")))
    with LendingRig() as rig, contextlib.ExitStack() as stack:
        set_up = zip(HEADS, (rig.model, rig.second_model), strict=True)
        loads = {}
        for name, model in set_up:
            rig.nodes[name].wait_until(lambda status: status["plan"])
            load = Load(rig.nodes[name].socket, model, frames_per_s=FRAMES_PER_S / 2)
            loads[name] = stack.enter_context(load)
        for number, kind in enumerate(itertools.islice(itertools.cycle(VICTIMS), count)):
            set_all_to_work(rig, rng)
            victim = rng.choice(VICTIMS[kind])
            print(f"{time.strftime('%T')} fault {number}: {kind}, {victim}", flush=True)
            with contextlib.contextmanager(getattr(rig, kind))(victim):
                for name, load in loads.items():
                    if not (kind.startswith("peer_") and name == victim):
                        load.wait_for_more(FRESH_FRAMES)
                time.sleep(rng.choice((0, 0, 2, 6)))  # The last outlasts a lease.
        set_all_to_work(rig, rng)
        stack.close()
        for node in rig.nodes.values():
            assert node.stop() == 0
            assert "Traceback" not in node.log, node.log
    for name, load in loads.items():
        print(f"{name}: {load.right} of {load.sent} frames answered once, and by its own model")
