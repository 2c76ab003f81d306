import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.daemon.cluster.lease import Lease
from placerd.daemon.mqtt.protocol import LEASE_S, LeaseOffer, Stamp, Stamper, Terms
from placerd.pipeline.protocol.messages import Service


@pytest.fixture
def stamper():
    return Stamper(0)


def offer(answers, *, head="a", number=1, release=False):
    terms = Terms(service=Service(head=head, model_id="m", spans=((0, number),)))
    return LeaseOffer(
        head=head, stamp=Stamp(head, number), answers=answers, terms=None if release else terms
    )


def test_a_lease_ends_unless_it_is_renewed(stamper):
    lease = Lease(stamper)
    lease.consider(offer(stamper.issue(0)), 0)
    lease.expire(LEASE_S - 1, heard_on_link_s=None)
    assert lease.terms
    lease.expire(LEASE_S + 1, heard_on_link_s=None)
    assert lease.terms is None


def test_the_tensor_link_renews_a_lease_without_the_broker(stamper):
    lease = Lease(stamper)
    lease.consider(offer(stamper.issue(0)), 0)
    lease.expire(100, heard_on_link_s=99)
    assert lease.terms


def test_a_second_head_can_neither_take_a_peer_nor_release_it(stamper):
    lease = Lease(stamper)
    lease.consider(offer(stamper.issue(0)), 0)
    lease.consider(offer(stamper.issue(1), head="b"), 1)
    lease.consider(offer(stamper.issue(1), head="b", number=2, release=True), 1)
    assert lease.offer.head == "a"


def test_a_recorded_offer_is_useless_later_and_after_a_restart(stamper):
    recorded = offer(stamper.issue(0))
    later, restarted = Lease(stamper), Lease(Stamper(0))
    later.consider(recorded, LEASE_S + 1)
    restarted.consider(recorded, 0)
    assert later.terms is None
    assert restarted.terms is None


def test_a_node_with_frames_of_its_own_serves_nobody(stamper):
    lease = Lease(stamper)
    lease.consider(offer(stamper.issue(0)), 0)
    lease.set_busy(True)
    lease.consider(offer(stamper.issue(1), number=2), 1)
    assert lease.terms is None


@given(st.lists(st.integers(1, 6), min_size=1))
def test_the_newest_offer_wins_in_any_order_and_however_often(numbers):
    stamper = Stamper(0)
    lease = Lease(stamper)
    offers = {n: offer(stamper.issue(0), number=n, release=n % 3 == 0) for n in range(1, 7)}
    for number in numbers:
        lease.consider(offers[number], 1)
    assert lease.terms == offers[max(numbers)].terms
