import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.daemon.cluster.lease import Leases
from placerd.daemon.mqtt.protocol import LEASE_S, MAX_GUESTS, LeaseOffer, Stamp, Stamper, Terms
from placerd.pipeline.protocol.messages import Service


@pytest.fixture
def stamper():
    return Stamper(0)


@pytest.fixture
def lending(stamper):
    leases = Leases(stamper)
    leases.restrict(lends=True, busy=True)
    return leases


def offer(answers, *, head="a", nonce=None, number=1, release=False, shared=False):
    terms = Terms(service=Service(head=head, model_id="m", spans=((0, number),)), shared=shared)
    stamp = Stamp(nonce or head, number)
    return LeaseOffer(head=head, stamp=stamp, answers=answers, terms=None if release else terms)


def test_a_lease_ends_unless_it_is_renewed(stamper):
    leases = Leases(stamper)
    leases.consider(offer(stamper.issue(0)), 0)
    leases.expire(LEASE_S - 1, heard_on_link_s={}.get)
    assert leases.terms
    leases.expire(LEASE_S + 1, heard_on_link_s={}.get)
    assert not leases.terms


def test_a_heads_own_link_renews_its_lease_without_the_broker(stamper, lending):
    for head in "ab":
        lending.consider(offer(stamper.issue(0), head=head, shared=True), 0)
    lending.expire(100, heard_on_link_s={"b": 99}.get)
    assert list(lending.terms) == ["b"]


@pytest.mark.parametrize("lends", [False, True])
def test_a_second_head_can_neither_take_an_exclusive_lease_nor_end_it(stamper, lends):
    leases = Leases(stamper)
    leases.restrict(lends=lends, busy=False)
    leases.consider(offer(stamper.issue(0)), 0)
    leases.consider(offer(stamper.issue(1), head="b"), 1)
    assert list(leases.terms) == ["a"]
    leases.consider(offer(stamper.issue(1), head="b", number=2, release=True), 1)
    assert list(leases.terms) == ["a"]


def test_a_full_lender_still_takes_a_head_of_the_first_release(stamper, lending):
    for number in range(MAX_GUESTS + 1):
        lending.consider(offer(stamper.issue(0), head=f"h{number}", shared=True), 0)
    lending.consider(offer(stamper.issue(0), head="old"), 0)
    assert list(lending.terms) == [*(f"h{number}" for number in range(MAX_GUESTS)), "old"]


def test_a_restarted_head_replaces_a_lease_that_only_a_link_keeps_alive(stamper, lending):
    lending.consider(offer(stamper.issue(0), shared=True), 0)
    lending.consider(offer(stamper.issue(1), nonce="again", shared=True), 1)
    assert lending.by_head["a"].head_nonce == "a"
    lending.expire(10, heard_on_link_s={"a": 10}.get)
    lending.consider(offer(stamper.issue(10), nonce="again", number=2, shared=True), 10)
    assert lending.by_head["a"].head_nonce == "again"


def test_a_recorded_offer_is_useless_later_and_after_a_restart(stamper):
    recorded = offer(stamper.issue(0))
    later, restarted = Leases(stamper), Leases(Stamper(0))
    later.consider(recorded, LEASE_S + 1)
    restarted.consider(recorded, 0)
    assert later.terms == restarted.terms == {}


def test_a_node_that_stops_lending_keeps_one_head_and_none_once_it_has_frames(stamper, lending):
    lending.consider(offer(stamper.issue(0)), 0)
    lending.consider(offer(stamper.issue(0), head="b", shared=True), 0)
    lending.restrict(lends=False, busy=False)
    assert list(lending.terms) == ["a"]
    lending.restrict(lends=False, busy=True)
    lending.consider(offer(stamper.issue(1), number=2), 1)
    assert not lending.terms


@given(st.lists(st.integers(1, 6), min_size=1))
def test_the_newest_offer_wins_in_any_order_and_however_often(numbers):
    stamper = Stamper(0)
    leases = Leases(stamper)
    offers = {n: offer(stamper.issue(0), number=n, release=n % 3 == 0) for n in range(1, 7)}
    for number in numbers:
        leases.consider(offers[number], 1)
    assert leases.terms.get("a") == offers[max(numbers)].terms
