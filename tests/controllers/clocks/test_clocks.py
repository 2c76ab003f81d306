import os

import pytest

from placerd.controllers.clocks.floor import REST_S, Floor
from placerd.core.board import ClockRequest
from placerd.support import sysfs
from tests.support.boards import (
    CPUFREQ,
    codes,
    limits_khz,
    make_board,
    open_board,
    put,
    set_temperature,
    tick,
)

CEILING = f"{CPUFREQ}/policy0/scaling_max_freq"
FOUND = {"policy0": (600_000, 1_500_000)}


@pytest.fixture
def written(monkeypatch):
    """The values written so far."""
    values, write_int = [], sysfs.write_int
    monkeypatch.setattr(
        sysfs, "write_int", lambda path, value: (values.append(value), write_int(path, value))
    )
    return values


def at(frequency_khz, *, busy=False):
    return ClockRequest(clocks={"policy0": frequency_khz}, busy=busy)


def test_the_floor_follows_the_level_only_while_busy_and_pause_is_as_found(pi4):
    with open_board(pi4) as board:
        tick(board, 0, at(1_250_000, busy=True))
        assert limits_khz(pi4) == {"policy0": (1_200_000, 1_200_000)}
        tick(board, 1, at(1_250_000))
        assert limits_khz(pi4) == {"policy0": (600_000, 1_200_000)}
        tick(board, 2, None)
        assert limits_khz(pi4) == FOUND


@pytest.mark.parametrize(
    ("governor", "floor_khz"), [("ondemand", 600_000), ("powersave", 1_200_000)]
)
def test_the_floor_rests_after_the_guard_has_acted_if_the_governor_follows_load(
    pi4, governor, floor_khz
):
    put(pi4, f"{CPUFREQ}/policy0/scaling_governor", governor)
    busy = at(1_200_000, busy=True)
    with open_board(pi4) as board:
        tick(board, 0, busy, limit_c=30)
        for second in range(1, 60):
            tick(board, second, busy)
        assert limits_khz(pi4) == {"policy0": (floor_khz, 1_200_000)}
        for second in range(60, 60 + int(REST_S)):
            tick(board, second, busy)
        assert limits_khz(pi4) == {"policy0": (1_200_000, 1_200_000)}


def test_the_floor_stays_up_while_firmware_throttles():
    floor, busy = Floor(lambda: "ondemand"), at(1_200_000, busy=True)
    assert not floor.is_raised(0, busy, capped=True, throttled=False)
    assert floor.is_raised(1, busy, capped=True, throttled=True)


def test_a_paused_board_is_still_guarded(pi4):
    set_temperature(pi4, 90)
    with open_board(pi4) as board:
        tick(board, 0, None)
        assert limits_khz(pi4) == {"policy0": (600_000, 600_000)}


@pytest.mark.parametrize(("clocks", "expected"), [(None, []), (at(900_000), [900_000, 1_500_000])])
def test_only_changes_are_written(pi4, written, clocks, expected):
    with open_board(pi4) as board:
        for second in range(100):
            tick(board, second, clocks)
    assert [value for value in written if value != 600_000] == expected


def test_a_level_dwells_unless_the_guard_objects(pi4, written):
    with open_board(pi4) as board:
        for step in range(100):
            tick(board, step / 100, at(1_000_000 + 100_000 * (step % 3)))
        assert len(written) == 4
        tick(board, 2, at(1_400_000))
        tick(board, 2.01, at(1_400_000), limit_c=30)
        assert written[-2:] == [1_400_000, 600_000]


def test_a_rival_is_reported_and_not_fought(pi4, written):
    with open_board(pi4) as board:
        for step in range(3000):
            tick(board, step / 10, at(900_000))
            if step % 5 == 0:
                put(pi4, CEILING, 1_500_000)
        assert codes(board) == {"limits_rewritten"}
        assert written.count(900_000) == 4
        for second in range(300, 700):
            tick(board, second, at(900_000))
        assert (codes(board), limits_khz(pi4)["policy0"][1]) == (set(), 900_000)


def test_the_guard_takes_its_ceiling_back_from_a_rival_within_seconds(pi4, written):
    set_temperature(pi4, 90)
    with open_board(pi4) as board:
        for step in range(600):
            tick(board, step / 10)
            put(pi4, CEILING, 1_500_000)
        assert 12 <= len(written) / 2 <= 16


def test_a_cap_that_the_owner_sets_on_an_untouched_board_is_left_alone(pi4, written):
    with open_board(pi4) as board:
        put(pi4, CEILING, 700_000)
        set_temperature(pi4, 70)
        verdicts = [tick(board, second) for second in range(60)]
    assert verdicts[-1].ceiling_ratio < 1
    assert written == []


def test_a_cap_of_unknown_origin_is_forgotten_when_it_lifts(pi4):
    put(pi4, CEILING, 900_000)
    with open_board(pi4) as board:
        tick(board, 0)
        put(pi4, CEILING, 1_500_000)
        tick(board, 1)
        assert (board.spec.domains[0].frequencies_khz[-1], codes(board)) == (1_500_000, set())
        tick(board, 2, limit_c=30)
        assert limits_khz(pi4)["policy0"][1] == 600_000
    assert limits_khz(pi4) == FOUND


def test_the_guard_carries_on_if_new_limits_cannot_be_saved(pi4, tmp_path, caplog):
    put(pi4, CEILING, 900_000)
    with open_board(pi4) as board:
        in_the_way = tmp_path / "run/limits.json"
        in_the_way.unlink(missing_ok=True)
        in_the_way.mkdir()
        put(pi4, CEILING, 1_500_000)
        for second in range(3):
            tick(board, second, limit_c=30)
        assert limits_khz(pi4)["policy0"][1] == 600_000
        in_the_way.rmdir()
    assert caplog.text.count("cannot save") == 1


def test_a_refused_write_is_reported_and_tried_again(pi4):
    with open_board(pi4) as board:
        (pi4 / CEILING).unlink()
        tick(board, 0, at(900_000))
        assert codes(board) == {"clock_write_failed"}
        put(pi4, CEILING, 1_500_000)
        tick(board, 1, at(900_000))
        assert (codes(board), limits_khz(pi4)["policy0"][1]) == (set(), 900_000)


def test_the_config_narrows_the_range_for_plans_pause_and_guard(pi4):
    with open_board(pi4, min_frequency_mhz=750, max_frequency_mhz=1250) as board:
        for second, request in enumerate([at(1_500_000), None]):
            tick(board, second, request)
            assert limits_khz(pi4)["policy0"][1] == 1_200_000
        tick(board, 2, None, limit_c=30)
        assert limits_khz(pi4)["policy0"][1] == 800_000
    assert limits_khz(pi4) == FOUND


def test_a_minimum_above_the_little_cpus_leaves_them_their_top_level(tmp_path):
    with open_board(
        make_board("rk3588-rock5b", tmp_path / "root"), min_frequency_mhz=2300
    ) as board:
        assert [d.frequencies_khz[0] for d in board.spec.domains] == [1_800_000, *[2_304_000] * 2]


def test_a_dry_run_decides_and_writes_nothing(pi4, written, tmp_path):
    set_temperature(pi4, 90)
    with open_board(pi4, dry_run=True) as board:
        assert tick(board, 0, at(900_000, busy=True)).ceiling_ratio == 0.4
    assert written == []
    assert not (tmp_path / "run").exists()


def test_without_permission_there_is_nothing_to_plan_with(pi4, written, monkeypatch):
    # Root may write any file, so the answer that other users get has to be supplied.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with open_board(pi4) as board:
        tick(board, 0, at(900_000))
        assert (board.spec.domains, codes(board)) == ((), {"no_write_permission"})
        assert board.sense(1).actual_khz == {"policy0": 1_100_000}
    assert written == []
