import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from placerd.core.board import BoardSpec, ClockRequest, FrequencyDomain
from placerd.core.observation import StageSample, Traffic
from placerd.core.plan import Plan, Route
from placerd.core.search.claims import ClaimMeter
from placerd.core.search.sharing import (
    Claim,
    guest_shares,
    imposed_clocks,
    joint_claim,
    max_min,
    shares,
    steadied,
)
from tests.support.announcements import BOARD

LEVELS = FrequencyDomain(name="cpu", frequencies_khz=(400, 600, 800, 1000), cpu_count=4)
SPEC = BoardSpec(model="test", domains=(LEVELS,), power=BOARD.spec.power)
DEMANDS = st.dictionaries(st.integers(0, 7), st.floats(0, 1))


def claim(khz, *, active=True, **fields):
    clocks = ClockRequest(clocks={"cpu": khz}, busy=active) if khz else None
    return Claim(clocks=clocks, active=active, **fields)


def level_for(*claims):
    request = joint_claim(claims, SPEC).clocks
    return request and request.clocks["cpu"]


@given(DEMANDS, st.floats(0, 1))
def test_max_min_wastes_nothing_and_nobody_who_wants_more_has_less_than_another(demands, room):
    granted = max_min(demands, room)
    assert sum(granted.values()) == pytest.approx(min(room, sum(demands.values())))
    for tenant, demand in demands.items():
        assert granted[tenant] == pytest.approx(min(demand, max(granted.values())))


@given(DEMANDS, st.floats(0, 1))
def test_no_tenant_changes_its_own_share_by_asking_for_more(demands, more):
    for tenant in demands:
        assert shares(demands | {tenant: more})[tenant] == pytest.approx(shares(demands)[tenant])


@pytest.mark.parametrize(
    ("own", "guests", "expected"),
    [
        ([], {"a": 0.0}, {"a": 1.0}),
        ([0.2], {"a": 1.0}, {"a": 0.8}),
        ([0.1, 0.1], {"a": 1.0, "b": 1.0}, {"a": 0.4, "b": 0.4}),
        ([0.2], {"a": 1.0, "b": 0.1}, {"a": 0.7, "b": 0.4}),
        ([0.95], {"a": 1.0}, {"a": 0.0}),
        ([1.0, 1.0], {"a": 1.0}, {"a": 0.0}),
    ],
)
def test_guests_divide_what_the_own_models_leave(own, guests, expected):
    assert guest_shares(own, guests) == pytest.approx(expected)


def test_a_share_ignores_noise_but_not_a_step_nor_the_ends():
    before = {"noise": 0.5, "step": 0.5, "all": 0.97, "none": 0.03}
    now = {"noise": 0.55, "step": 0.6, "all": 1.0, "none": 0.0, "new": 0.3}
    assert steadied(before, now) == now | {"noise": 0.5}


def test_the_clock_is_the_highest_that_an_active_tenant_asks_for():
    assert level_for(claim(400), claim(600), claim(1000, active=False)) == 600
    assert level_for(claim(400, active=False), claim(800, active=False)) == 800
    assert level_for(claim(400), claim(None, active=False)) == 400
    assert level_for(claim(400), claim(None)) is None


def test_thrifty_tenants_get_a_clock_that_carries_them_all():
    light, heavy = (claim(400, thrifty=True, demand=demand) for demand in (0.1, 0.3))
    assert [level_for(light, light), level_for(heavy), level_for(heavy, heavy)] == [400, 400, 800]


@given(st.lists(st.tuples(*[st.sampled_from(LEVELS.frequencies_khz)] * 2), min_size=2, max_size=4))
def test_tenants_that_only_change_for_a_gain_never_hold_each_other_up(tenants):
    needs, asks = map(list, zip(*tenants, strict=True))
    for _ in tenants:
        told = [
            imposed_clocks(claim(own), [{"cpu": khz} for khz in asks[:n] + asks[n + 1 :]], SPEC)
            for n, own in enumerate(asks)
        ]
        asks = [
            ask if imposed and imposed["cpu"] >= need else need
            for need, ask, imposed in zip(needs, asks, told, strict=True)
        ]
    assert max(asks) == max(needs)


HOME = Plan((Route.whole("head", 1),))
BOTH = Plan((Route.whole("head", 1), Route.whole("peer", 1)))


def window(used, *, blocked=0.0, under_way=0.0):
    stage = StageSample(node="head", start=0, end=1, frames=5, compute_s=used / 2)
    return Traffic(window_s=0.5, blocked_s=blocked / 2, latency_s=under_way / 2, stages=(stage,))


def demand_after(*windows, plan=HOME, node="head", board=BOARD, objective="throughput"):
    meter = ClaimMeter("head")
    for traffic in windows:
        meter.observe(traffic, plan)
    return meter.claim(node, board, None, objective, active=True).demand


def test_a_backlog_claims_the_board_at_once_and_a_lull_gives_it_back_slowly():
    light, full = window(0.2), window(1.0, blocked=1.0)
    assert demand_after(*[light] * 20) == 0.2
    assert demand_after(*[light] * 20, full) == 1
    assert demand_after(full, light) > 0.7
    assert demand_after(full, *[light] * 4) < 0.5


def test_a_backlog_claims_only_the_boards_of_its_plan():
    full = window(1.0, blocked=1.0)
    assert [demand_after(full, plan=plan, node="peer") for plan in (HOME, BOTH)] == [0, 1]


def test_a_client_that_waits_for_each_result_wins_the_board_back_from_a_guest():
    assert demand_after(*[window(0.5, under_way=0.97)] * 8) > 0.9


def test_a_thrifty_model_claims_what_it_would_need_at_the_top_clock():
    reading = replace(BOARD.reading, limit_khz={"cpu": 400})
    slow, windows = replace(BOARD, spec=SPEC, reading=reading), [window(0.8)] * 20
    assert demand_after(*windows, board=slow, objective="energy") == 0.32
    assert demand_after(*windows, board=slow, objective="throughput") == 0.8
