"""Seeded faults under load. `make chaos` runs the long one, and checks the recovery times."""

import contextlib
import itertools
import os
import random
import time
from collections import defaultdict

import pytest

from tests.chaos.rig import HEAD, PEERS, Rig
from tests.support.boards import limits_khz
from tests.support.load import Load
from tests.support.marks import slow

ANY_NODE = (HEAD, *PEERS)
VICTIMS = {
    "peer_killed": PEERS,
    "partition": ANY_NODE,
    "worker_killed": ANY_NODE,
    "broker_killed": ("broker",),
    "peer_frozen": PEERS,
    "disk_full": ANY_NODE,
    "clock_jump": ANY_NODE,
    "deaf": ANY_NODE,
    "mute": ANY_NODE,
    "worker_frozen": ANY_NODE,
    "broker_frozen": ("broker",),
    "peers_parted": ("peers",),
    "packet_loss": ("all",),
    "disk_read_only": ANY_NODE,
    "stored_model_damaged": ANY_NODE,
    "stored_models_deleted": PEERS,
    "model_file_replaced": (HEAD,),
    "sensor_blocked": ANY_NODE,
    "reload_flood": ANY_NODE,
    "bad_frames": (HEAD,),
    "idle_clients": (HEAD,),
    "broker_slow": ("broker",),
    "source_killed": (HEAD,),
}
# These hold on a machine that does nothing else. A link is given up after 2 s of silence.
MAX_WAIT_S = 5
# These may end the head's own worker. It gets 3 s if frozen, and its successor loads the model.
MAX_WAIT_FOR_A_WORKER_S = 12
WORKER_FAULTS = ("worker_", "disk_", "stored_model", "model_file_")
# A lease that has run out takes 5 s more.
MAX_RETURN_S = 15
FRAMES_PER_S = 100
# More than can be under way, so these results were all computed after the fault.
FRESH_FRAMES = 100


def route(share, *stages):
    return {
        "share": share,
        "stages": [dict(zip(("node", "start", "end"), s, strict=True)) for s in stages],
    }


# Each keeps both peers at work, so that every fault has frames to lose.
PINS = (
    [route(1, (HEAD, 0, 1), ("left", 1, 3), ("right", 3, 4))],
    [route(1, ("right", 0, 2), ("left", 2, 4))],
    [
        route(0.2, (HEAD, 0, 4)),
        route(0.4, ("left", 0, 4)),
        route(0.4, (HEAD, 0, 2), ("right", 2, 4)),
    ],
)


def wait_until_both_peers_work(rig):
    for peer in (rig.nodes[name] for name in PEERS):
        before = peer.wait_until()["frames"]["computed_here"]
        peer.wait_until(lambda s, before=before: s["frames"]["computed_here"] > before + 10)


def repin(rig, rng):
    rig.head.wait_for_peers(*PEERS)
    rig.head.command("pin", routes=rng.choice(PINS), frequency_mhz=rng.choice((900, 1200)))
    rig.head.wait_until(lambda status: not status["pending_plan"])
    wait_until_both_peers_work(rig)


def inflict(rig, load, kind, victim, rng):
    """Returns the longest wait for a result, and how long both peers took to be in use again."""
    load.longest_wait_s = 0
    with contextlib.contextmanager(getattr(rig, kind))(victim):
        if rng.random() < 0.3:  # Mended before anyone gives up, so late answers turn up.
            time.sleep(rng.uniform(0.05, 2))
        else:
            load.wait_for_more(FRESH_FRAMES)
            time.sleep(rng.choice((0, 0, 2, 6)))  # The last outlasts a lease.
    mended_s = time.monotonic()
    wait_until_both_peers_work(rig)
    return load.longest_wait_s, time.monotonic() - mended_s


def run_faults(count, seed):
    rng, outcomes = random.Random(seed), defaultdict(list)
    with Rig() as rig:
        rig.head.wait_for_peers(*PEERS)
        with Load(rig.head.socket, rig.model, frames_per_s=FRAMES_PER_S) as load:
            for number, kind in enumerate(itertools.islice(itertools.cycle(VICTIMS), count)):
                if number % 3 == 0:
                    repin(rig, rng)
                victim = rng.choice(VICTIMS[kind])
                print(f"{time.strftime('%T')} fault {number}: {kind}, {victim}", flush=True)
                outcomes[kind].append(inflict(rig, load, kind, victim, rng))
        rig.check_that_each_picture_was_published_once()
        for node in rig.nodes.values():
            assert node.stop() == 0
            assert limits_khz(node.root) == {"policy0": (600_000, 1_500_000)}
            assert "Traceback" not in node.log, node.log
    print(f"\n{count} faults; {load.right} of {load.sent} frames answered once, and rightly")
    return outcomes


@pytest.mark.timeout(600)
@pytest.mark.parametrize("count", [3, *slow(7)])
def test_a_few_faults_lose_no_frame(count):
    assert len(run_faults(count, seed=0)) == count


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_many_faults_lose_no_frame():
    outcomes = run_faults(
        int(os.environ.get("FAULTS", 4 * len(VICTIMS))), int(os.environ.get("SEED", "1"))
    )
    print(f"{'fault':22}{'count':>6}{'longest wait, s':>18}{'peers in use after, s':>24}")
    for kind, rows in outcomes.items():
        waits_s, returns_s = zip(*rows, strict=True)
        print(f"{kind:22}{len(rows):6}{max(waits_s):18.1f}{max(returns_s):24.1f}")
    for kind, rows in outcomes.items():
        max_wait_s = MAX_WAIT_FOR_A_WORKER_S if kind.startswith(WORKER_FAULTS) else MAX_WAIT_S
        assert all(wait_s <= max_wait_s and back_s <= MAX_RETURN_S for wait_s, back_s in rows), kind
