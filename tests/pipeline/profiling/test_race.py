"""How a race is judged. test_trials.py holds real ones."""

from types import SimpleNamespace

import pytest

from placerd.pipeline.profiling import race
from placerd.pipeline.profiling.race import Round, Speed, disqualified, judge, winner
from placerd.pipeline.protocol.engine_setup import EngineSetup, Race, RaceEntry
from tests.support import models

USUAL = RaceEntry(parallel_frames=2, lone_threads=2, fps=100, lone_ms=10)
TWO_SLOTS = EngineSetup(engine="openvino", parallel_frames=2)
ONE_SLOT = EngineSetup(engine="openvino", threads=2, lone_threads=2)


def rounds(*gains, cpu=1.0, was_quiet=True):
    """Each at another clock. A gain is (loaded, lone)."""
    return [
        Round(
            Speed(100 * clock, 0.02 / clock, 0.01 / clock),
            Speed(100 * clock * loaded, 0.02 / clock / cpu, 0.01 / clock / lone),
            was_quiet,
        )
        for clock, (loaded, lone) in zip([1, 0.3, 0.6, 1, 0.5], gains, strict=False)
    ]


@pytest.mark.parametrize(
    ("gains", "is_faster"),
    [
        ([(1.3, 1.0)] * 3, True),
        ([(1.0, 1.3)] * 3, True),
        ([(1.05, 1.05)] * 5, False),
        ([(2.0, 0.7)] * 5, False),
        ([(0.7, 2.0)] * 5, False),
        ([(1.3, 1.0)] * 4 + [(0.5, 0.5)], True),
        ([(3.0, 3.0)] * 3 + [(1.0, 1.0)] * 2, False),
        ([(3.0, 3.0)] * 2 + [(1.0, 1.0)], False),
    ],
)
def test_a_winner_is_clearly_faster_nearly_every_time_and_slower_at_nothing(gains, is_faster):
    assert judge(USUAL, TWO_SLOTS, rounds(*gains)).is_faster == is_faster


def test_rounds_beside_other_work_are_left_out_if_enough_were_quiet():
    mixed = rounds(*[(2.0, 1.25)] * 3) + rounds(*[(0.1, 0.1)] * 2, was_quiet=False)
    entry = judge(USUAL, TWO_SLOTS, mixed)
    assert (entry.fps, entry.lone_ms, entry.is_faster) == pytest.approx((200, 8, True))


@pytest.mark.parametrize(
    ("setup", "cpu", "is_faster"),
    [(TWO_SLOTS, 1.2, False), (TWO_SLOTS, 1.4, True), (ONE_SLOT, 1.4, False), (ONE_SLOT, 2, True)],
)
def test_on_a_busy_board_only_cpu_time_counts(setup, cpu, is_faster):
    busy = rounds(*[(3.0, 3.0)] * 5, cpu=cpu, was_quiet=False)
    assert judge(USUAL, setup, busy).is_faster == is_faster


@pytest.mark.parametrize(
    ("helped_ms", "alone_ms", "was_quiet", "gain_little"),
    [
        ([1.5], 1.9, True, True),
        ([1.5], 2.1, True, False),
        ([19], 20, True, True),
        ([20, 11, 20], 20, True, False),
        ([20], 20, False, False),
    ],
)
def test_a_lone_frame_keeps_only_threads_that_help(helped_ms, alone_ms, was_quiet, gain_little):
    helped = [Speed(1, 1, ms / 1000) for ms in helped_ms]
    without = [Round(helped[0], Speed(1, 1, alone_ms / 1000), was_quiet)] * 3
    assert race.helpers_gain_little(helped, without) == gain_little


def test_auto_takes_the_best_clear_winner_and_a_named_engine_its_best_setup():
    level, slower = (judge(USUAL, TWO_SLOTS, rounds(*[(g, g)] * 3)) for g in (1.0, 0.5))
    fast, fastest = (judge(USUAL, ONE_SLOT, rounds(*[(g, g)] * 3)) for g in (1.5, 2.0))
    doubted = RaceEntry(engine="openvino", fps=900, lone_ms=1, is_faster=True, note="unchecked")
    wrong = disqualified(TWO_SLOTS, "wrong")

    def chosen(engine, *others):
        return winner(Race(entries=(USUAL, *others)), engine)

    assert chosen(None, level, wrong, doubted) == USUAL
    assert chosen(None, fast, fastest, level) == fastest
    assert chosen("openvino", slower, level, wrong) == level
    assert chosen("openvino", level, doubted) == doubted
    assert chosen("openvino", wrong) == USUAL


def test_contenders_for_which_no_time_is_left_are_not_raced(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "BUDGET_S", 0)
    monkeypatch.setattr(race, "BUDGET_FRAMES", 0)
    monkeypatch.setattr(race, "LOADED_S", 0)
    monkeypatch.setattr(race, "LONE_S", 0)
    graph = models.open_graph(models.tiny_cnn(tmp_path / "cnn.onnx"))
    result = race.race(graph, USUAL.setup, [TWO_SLOTS, ONE_SLOT])
    assert [entry.setup for entry in result.entries] == [USUAL.setup, TWO_SLOTS]
    assert all(entry.agrees and entry.fps > 0 and entry.lone_ms > 0 for entry in result.entries)


def test_the_rate_under_load_leaves_out_the_frame_that_found_the_board_idle(monkeypatch):
    spent_s = []
    stage = SimpleNamespace(
        setup=EngineSetup(), run=lambda _: spent_s.append(0.01 if spent_s else 0.05)
    )
    clock = SimpleNamespace(perf_counter=lambda: sum(spent_s), process_time=lambda: 0.0)
    monkeypatch.setattr(race, "time", clock)
    assert race._speed(stage, {}).fps == pytest.approx(100)
