import random
from collections import Counter

import pytest

from placerd.daemon.cluster.recruiting import MAX_PEERS, choose_peers
from placerd.daemon.mqtt.protocol import LENDING, MAX_GUESTS, Following
from tests.support.announcements import announcement


def settle(heads, peer_count, *, seed=0, serving=None):
    """Let all heads ask at once, round after round, until nothing changes."""
    rng = random.Random(seed)
    serving = serving or dict.fromkeys(f"p{number}" for number in range(peer_count))
    for _ in range(15):
        seen = {peer: announcement(peer, serving=head) for peer, head in serving.items()}
        seen |= {head: announcement(head, **fields) for head, fields in heads.items()}
        asks = {
            head: choose_peers(
                head, seen[head], {name: seen[name] for name in seen if name != head}, in_use=()
            )
            for head in heads
        }
        after = {}
        for peer, head in serving.items():
            askers = [asker for asker in heads if peer in asks[asker]]
            after[peer] = (head if head in askers else None) if head else _any(rng, askers)
        if after == serving:
            return serving
        serving = after
    raise AssertionError("the heads did not settle")


def _any(rng, askers):
    return rng.choice(askers) if askers else None


BUSY, IDLE = {"appetite": "busy"}, {"appetite": "idle"}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("head_count", "peer_count"), [(10, 20), (3, 7), (4, 2), (2, 1)])
def test_heads_share_the_peers_evenly(head_count, peer_count, seed):
    heads = {f"h{number}": BUSY for number in range(head_count)}
    held = Counter(settle(heads, peer_count, seed=seed).values())
    assert None not in held
    assert max(held[head] for head in heads) - min(held[head] for head in heads) <= 1


def test_a_head_takes_no_more_than_a_route_can_use():
    assert Counter(settle({"h": BUSY}, 12).values())["h"] == MAX_PEERS


def test_a_late_head_gets_its_share():
    serving = settle({"early": BUSY, "late": BUSY}, 4, serving=settle({"early": BUSY}, 4))
    assert Counter(serving.values()) == {"early": 2, "late": 2}


def test_an_idle_head_gives_way_to_a_busy_one():
    serving = settle({"idle": IDLE, "busy": BUSY}, 2, serving=settle({"idle": IDLE}, 2))
    assert set(serving.values()) == {"busy"}


def test_a_head_keeps_to_its_allowed_peers_and_claims_no_others():
    heads = {"picky": BUSY | {"allowed_peers": ("p0",)}, "idle": IDLE}
    assert settle(heads, 3) == {"p0": "picky", "p1": "idle", "p2": "idle"}


@pytest.mark.parametrize(
    ("own", "other", "asked"),
    [("busy", "idle", ["x"]), ("busy", "busy", []), ("idle", "idle", []), ("none", "none", [])],
)
def test_only_a_busy_head_asks_another_head_and_only_an_idle_one(own, other, asked):
    others = {"x": announcement("x", appetite=other)}
    assert choose_peers("h", announcement("h", appetite=own), others, in_use=()) == asked


def test_a_peer_that_its_head_cannot_use_goes_to_a_rival_however_rich():
    heads = {"walled": BUSY | {"unusable_peers": ("p0",)}, "idle": IDLE}
    assert settle(heads, 1, serving={"p0": "walled"}) == {"p0": "idle"}


def test_a_peer_that_nobody_can_use_stays_where_it_is_for_another_try():
    heads = dict.fromkeys(("a", "b"), BUSY | {"unusable_peers": ("p0",)})
    assert settle(heads, 1, serving={"p0": "a"}) == {"p0": "a"}


def test_unusable_peers_make_way_for_others():
    full = settle({"h": BUSY}, MAX_PEERS)
    heads = {"h": BUSY | {"unusable_peers": tuple(full)}}
    assert settle(heads, 0, serving=full | {"new": None})["new"] == "h"


def lender(name, guests=(), **fields):
    followings = tuple(Following(head=head, head_nonce=head, model=None) for head in guests)
    return announcement(name, features=(LENDING,), guests=followings, **fields)


@pytest.mark.parametrize("own", [BUSY, IDLE])
def test_a_head_asks_every_lender_even_a_busy_one_that_has_other_guests(own):
    others = {"head": lender("head", **BUSY), "peer": lender("peer", ["head"], serving="old")}
    assert choose_peers("h", announcement("h", **own), others, in_use=()) == ["peer", "head"]


def test_a_head_asks_only_the_lenders_that_it_is_allowed():
    others = {name: lender(name) for name in "pq"}
    own = announcement("h", allowed_peers=("q",), **BUSY)
    assert choose_peers("h", own, others, in_use=()) == ["q"]


def test_an_idle_guest_of_a_full_lender_makes_way_for_a_busy_head():
    guests = [f"h{number}" for number in range(MAX_GUESTS)]
    idle, late = announcement("h0", **IDLE), announcement("late", **BUSY)
    full = {"p": lender("p", guests)}
    assert choose_peers("late", late, full, in_use=()) == []
    assert choose_peers("h0", idle, full, in_use=()) == ["p"]
    assert choose_peers("h0", idle, full | {"late": late}, in_use=()) == []
    assert choose_peers("h0", idle, {"p": lender("p", guests[1:]), "late": late}, in_use=()) == []


def test_ten_heads_that_meet_twenty_lenders_settle_with_all_the_peers_that_they_can_use():
    heads = [f"h{number}" for number in range(10)]
    guests = {name: [] for name in (*heads, *(f"p{number}" for number in range(20)))}
    history = []
    for _ in range(6):
        seen = {n: lender(n, held, **(BUSY if n in heads else {})) for n, held in guests.items()}
        asks = {
            head: choose_peers(head, seen[head], {n: seen[n] for n in seen if n != head}, in_use=())
            for head in heads
        }
        guests = {name: [h for h in heads if name in asks[h]][:MAX_GUESTS] for name in guests}
        history.append(guests)
    assert history[-1] == history[-2]
    assert Counter(head for held in guests.values() for head in held) == dict.fromkeys(heads, 7)
    assert not any(guests[head] for head in heads)
