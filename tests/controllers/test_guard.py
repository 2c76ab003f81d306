import random
from dataclasses import replace
from itertools import pairwise
from statistics import mean

import pytest
from msgspec import structs

from placerd.controllers.guard import ThermalGuard
from placerd.core.board import Reading, Verdict
from tests.support.thermal import (
    LIMIT_C,
    SPECS,
    Bench,
    Physics,
    ambush,
    hostile_run,
    random_physics,
)

PI4 = SPECS["pi4"]
LOWEST = 600 / 1500


def busy_reading(temperature_c, load_ratio=1.0):
    return Reading(
        temperature_c=temperature_c,
        actual_khz={},
        limit_khz={},
        load_ratio=load_ratio,
        memory_available_bytes=0,
        power_w=0,
        power_source="estimated",
    )


def review(guard, now_s, temperature_c, load_ratio=1.0):
    return guard.review(now_s, busy_reading(temperature_c, load_ratio), LIMIT_C)


def settled(physics, *, period_s=1.0, load_ratio=1.0, seconds=100):
    bench = Bench(physics, start_c=LIMIT_C - 6, period_s=period_s)
    bench.run(seconds, load=lambda bench: load_ratio)
    return bench.run(seconds, load=lambda bench: load_ratio)


@pytest.mark.parametrize("runs", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("attack", [hostile_run, ambush])
def test_no_plan_or_load_takes_a_board_two_degrees_past_the_limit(attack, runs):
    peak_c, seed = max((attack(seed), seed) for seed in range(runs))
    print(f"{attack.__name__}: {peak_c - LIMIT_C:+.2f} °C at worst in {runs} runs, seed {seed}")
    assert LIMIT_C - 1 < peak_c <= LIMIT_C + 2


def test_those_boards_overheat_without_the_guard(monkeypatch):
    monkeypatch.setattr(ThermalGuard, "review", lambda *_: Verdict())
    assert sum(ambush(seed) > LIMIT_C + 2 for seed in range(30)) > 15


def test_a_board_that_heats_faster_than_assumed_is_learned():
    def breaches(warned):
        peaks_c = (ambush(seed, surge_c=(12, 16), warned=warned) for seed in range(60))
        return sum(peak_c > LIMIT_C + 2 for peak_c in peaks_c)

    assert breaches(warned=True) <= breaches(warned=False) / 4 > 0


@pytest.mark.slow
def test_boards_that_heat_too_fast_for_the_promise_overshoot_by_little_more():
    peaks_c = [ambush(seed, surge_c=(9, 16)) - LIMIT_C for seed in range(1000)]
    breaches = sum(peak_c > 2 for peak_c in peaks_c)
    print(f"9-16 °C in 3 s: {max(peaks_c):+.1f} °C at worst, over 2 °C in {breaches} of 1000 runs")
    assert max(peaks_c) < 7


def test_random_boards_run_at_their_highest_sustainable_clock():
    boards = [random_physics(random.Random(seed)) for seed in range(40)]
    speeds = [
        mean(ratio for _, ratio, _ in settled(physics, seconds=200)) / physics.sustainable_ratio()
        for physics in boards
    ]
    print(f"of the best fixed level: {mean(speeds):.3f} on average, {min(speeds):.3f} at worst")
    assert mean(speeds) > 0.98
    assert min(speeds) > 0.85


@pytest.mark.parametrize("period_s", [0.01, 0.1, 1, 5, 10])
def test_it_governs_at_any_period(period_s):
    physics = Physics(idle_c=45, sink_time_s=40, lag_s=1)
    ticks = settled(physics, period_s=period_s, seconds=max(100, 60 * period_s))
    assert max(peak_c for peak_c, _, _ in ticks) < LIMIT_C + 1
    assert mean(ratio for _, ratio, _ in ticks) > 0.9 * physics.sustainable_ratio()
    assert sum(a[1] != b[1] for a, b in pairwise(ticks)) <= 15


def test_it_holds_the_limit_when_a_fan_fails_and_lets_go_when_it_returns():
    cooled = Physics(idle_c=40, sink_rise_c=18, sink_time_s=10, lag_s=2)
    bench = Bench(cooled, start_c=40)
    assert all(verdict == Verdict() for _, _, verdict in bench.run(60))
    bench.physics = replace(cooled, sink_rise_c=46)
    assert max(peak_c for peak_c, _, _ in bench.run(60)) < LIMIT_C + 2
    assert bench.verdict.reason == "heat"
    bench.physics = cooled
    assert bench.run(15)[-1][2] == Verdict()


def test_it_acts_before_the_limit_on_a_rising_temperature():
    rising, steady = ThermalGuard(PI4), ThermalGuard(PI4)
    for second in range(150):
        on_rise = review(rising, second, max(60, 72 - 1.5 * (149 - second)))
        on_steady = review(steady, second, 72)
    assert on_rise.reason == "heat"
    assert on_steady == Verdict()


def test_a_clock_that_under_voltage_held_down_is_not_trusted_to_run_cool():
    guard, reading = ThermalGuard(PI4), busy_reading(71)
    held = structs.replace(reading, actual_khz=PI4.clocks_at(0), throttled=("under_voltage",))
    assert [guard.review(s, held, LIMIT_C) for s in range(150)][-1].ceiling_ratio <= 0.6
    assert [guard.review(s, reading, LIMIT_C) for s in range(150, 300)][-1] == Verdict()


def test_extra_ticks_do_not_make_it_bolder():
    regular, woken = ThermalGuard(PI4), ThermalGuard(PI4)
    for second in range(30):
        expected = review(regular, second, 71, load_ratio=0.1)
        for extra_s in (0, 0, 0.001, 0.002):
            verdict = review(woken, second + extra_s, 71, load_ratio=0.1)
    assert verdict.ceiling_ratio == expected.ceiling_ratio < 1


def test_it_sheds_work_while_the_lowest_clock_is_too_hot():
    bench = Bench(Physics(idle_c=66, sink_time_s=30), start_c=66)
    ticks = bench.run(300, load=lambda bench: 0.0 if bench.verdict.shedding else 1.0)
    changes = [after[2].shedding for before, after in pairwise(ticks) if before[2] != after[2]]
    assert {True, False} == set(changes)
    assert all(verdict.ceiling_ratio == LOWEST for _, _, verdict in ticks if verdict.shedding)
    assert max(peak_c for peak_c, _, _ in ticks) < LIMIT_C + 2


def test_a_board_whose_clock_cannot_be_set_can_only_shed():
    guard = ThermalGuard(structs.replace(PI4, domains=()))
    assert [review(guard, second, 80).shedding for second in range(5)] == [False] * 3 + [True] * 2
    assert [review(guard, second, 60) for second in range(5, 10)][-1] == Verdict()


def test_it_rides_out_one_missing_reading_and_goes_safe_when_they_stop():
    guard = ThermalGuard(PI4)
    review(guard, 0, 40)
    assert review(guard, 1, None) == Verdict()
    assert review(guard, 2, None) == Verdict(ceiling_ratio=LOWEST, reason="no_temperature")
    assert review(guard, 3, 40) == Verdict()


def test_it_stands_aside_only_where_there_never_was_a_sensor():
    assert review(ThermalGuard(PI4), 0, None) == Verdict()
    assert review(ThermalGuard(PI4, has_sensor=True), 0, None).reason == "no_temperature"
