"""The caps, against a board with a meter. tests/simulation/test_power_cap.py has the rest."""

import random
from itertools import pairwise
from statistics import mean

import pytest

from placerd.controllers.guard import Guard
from placerd.core.board import Caps, ClockRequest, Verdict
from tests.controllers.test_guard import busy_reading
from tests.support.boards import codes, limits_khz, open_board
from tests.support.power import Draw, PowerBench, highest_mean_w, random_draw, random_load
from tests.support.thermal import LIMIT_C, SPECS


def worst_ratio(seed):
    rng = random.Random(seed)
    draw = random_draw(rng)
    idle_w, busy_w = draw.power_w(0, 0), draw.power_w(1, 1)
    bench = PowerBench(draw, idle_w + (busy_w - idle_w) * rng.random() ** 2, seed=seed)
    ticks = bench.run(90, load=random_load(rng))
    return highest_mean_w([(1, power_w) for power_w, _ in ticks]) / bench.cap_w


@pytest.mark.parametrize("runs", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_meter_holds_the_cap_on_pis_that_are_far_from_their_model(runs):
    ratio, seed = max((worst_ratio(seed), seed) for seed in range(runs))
    print(f"with a meter: {ratio - 1:+.1%} of the cap at worst in {runs} runs, seed {seed}")
    assert 0.99 < ratio <= 1.05


@pytest.mark.parametrize("cap_w", [3.0, 4.0, 5.0, 6.0, 7.0])
def test_a_full_load_settles_just_under_the_cap(cap_w):
    ticks = PowerBench(Draw(), cap_w).run(90)[30:]
    assert 0.92 * cap_w < mean(power_w for power_w, _ in ticks) <= cap_w
    assert sum(a.ceiling_ratio != b.ceiling_ratio for (_, a), (_, b) in pairwise(ticks)) == 0


def test_a_light_load_gets_a_higher_clock_than_a_full_one():
    light, full = PowerBench(Draw(), 6.0), PowerBench(Draw(), 6.0)
    light.run(20)
    light.run(20, load=lambda bench: 0.25)
    full.run(20)
    assert full.verdict.ceiling_ratio < light.verdict.ceiling_ratio
    assert full.verdict.capped_by == ("power",)


def test_a_cap_that_full_load_stays_under_changes_nothing():
    assert {verdict for _, verdict in PowerBench(Draw(), 12.0).run(20)} == {Verdict()}


def test_a_cap_below_the_measured_idle_power_is_a_problem_and_work_goes_on():
    bench = PowerBench(Draw(idle_ratio=1.5), 3.2)
    bench.run(20)
    assert [problem.code for problem in bench.guard.problems] == ["power_cap_below_idle"]
    assert (bench.verdict.ceiling_ratio, bench.verdict.duty_ratio) == (1500 / 2400, 1)
    bench.cap_w = 5.0
    bench.run(1)
    assert not bench.guard.problems


def test_other_programs_that_pass_the_cap_are_a_problem_and_leave_no_lasting_debt():
    bench = PowerBench(Draw(), 3.5)
    bench.run(20, others_ratio=1.0)
    assert [problem.code for problem in bench.guard.problems] == ["power_cap_exceeded"]
    assert mean(power_w for power_w, _ in bench.run(15)[10:]) > 0.95 * 3.5
    assert not bench.guard.problems


def test_a_frequency_cap_slows_only_the_domains_that_are_above_it():
    spec = SPECS["rk3588"]
    verdict = Guard(spec).review(0, busy_reading(None), LIMIT_C, Caps(max_frequency_khz=2_100_000))
    assert verdict.allowed_clocks(spec) == {"policy0": 1_800_000, "policy4": 2_016_000}
    assert verdict.capped_by == ("frequency",)


def test_a_board_without_a_meter_is_held_by_its_estimate(pi4):
    def hold(now_s, cap_w):
        verdict = board.guard(now_s, board.sense(now_s), LIMIT_C, Caps(max_power_w=cap_w))
        board.apply(now_s, ClockRequest(clocks={}, busy=True), verdict)
        return verdict

    with open_board(pi4) as board:
        model = board.spec.power
        hold(0, model.power_w(1050 / 1500, 1) / 0.99)
        assert limits_khz(pi4) == {"policy0": (600_000, 1_000_000)}
        assert "power_cap_below_idle" not in codes(board)
        assert hold(1, model.idle_w - 0.1).duty_ratio == 1
        assert limits_khz(pi4) == {"policy0": (600_000, 600_000)}
        assert "power_cap_below_idle" in codes(board)
