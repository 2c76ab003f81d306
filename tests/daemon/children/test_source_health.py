import itertools
import signal

import pytest

from placerd.core.problem import Problem
from placerd.daemon.children.source_activity import SourceActivity
from placerd.daemon.children.source_health import SourceHealth
from placerd.pipeline.protocol.source_messages import SourceStep

DOWN = Problem(code="source", message="The camera refuses.")


def shown(results):
    """Whether there is a problem after each result, at one a second. `x` is an error."""
    health = SourceHealth()
    states = ""
    for now_s, result in enumerate(results):
        health.note_result("bad" if result == "x" else None, now_s)
        states += "!" if health.problems(now_s) else "."
    return states


@pytest.mark.parametrize(
    ("results", "states"),
    [
        ("x..x..xxxx..x...", "................"),
        ("xxxxxx..........", "....!!!!!!!....."),
        (".xxxxxxx.xxxxxxx", ".......!!!!!!!!!"),
    ],
)
def test_only_a_run_of_errors_is_a_problem(results, states):
    assert shown(results) == states


@pytest.mark.parametrize(("errors", "is_problem"), [([None] + ["bad"] * 9, False), (["bad"], True)])
def test_a_finished_folder_is_a_problem_only_if_every_picture_failed(errors, is_problem):
    health = SourceHealth()
    for error in errors:
        health.note_result(error, 0)
    health.note_finished(0)
    assert bool(health.problems(1000)) == is_problem


def test_a_camera_that_keeps_dropping_out_does_not_flicker():
    health, states = SourceHealth(), []
    for now_s in range(600):
        if now_s % 20 == 0 and now_s < 400:
            health.note("failure", DOWN, now_s)
        else:
            health.note_result(None, now_s)
        states.append(bool(health.problems(now_s)))
    assert [state for state, _ in itertools.groupby(states)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("kind", "word", "is_ended"),
    [("task", "task hangs", True), ("model", "no answer", False), ("start", "to load", False)],
)
def test_a_step_that_takes_too_long_is_shown(kind, word, is_ended):
    activity = SourceActivity(30, 0)
    activity.note_step(SourceStep(kind), 0)
    assert (activity.delay(5), activity.must_end(5)) == (None, False)
    activity.note_event(40)
    assert word in activity.delay(40).message
    assert activity.must_end(40) == is_ended


def test_waiting_for_a_slow_or_capped_models_turns_is_no_problem():
    activity = SourceActivity(30, 0)
    activity.note_step(SourceStep("model"), 0)
    activity.note_turn(60, 0)
    assert activity.delay(8 * 60) is None
    assert "no answer" in activity.delay(3600).message

    activity.note_turn(0.1, 500)
    assert activity.delay(510) is None
    assert "no answer" in activity.delay(530).message


def test_a_process_that_falls_silent_is_ended_and_no_frame_is_blamed():
    activity = SourceActivity(30, 0)
    activity.note_step(SourceStep("idle"), 0)
    assert activity.must_end(31)
    assert activity.death(-signal.SIGKILL).suspect is None


@pytest.mark.parametrize(
    ("alone", "number", "certain"),
    [(True, signal.SIGSEGV, True), (False, signal.SIGSEGV, False), (True, signal.SIGKILL, False)],
)
def test_one_death_convicts_only_a_frame_that_crashed_alone(alone, number, certain):
    activity = SourceActivity(30, 0)
    activity.note_step(SourceStep("task", b"a.jpg", alone), 0)
    assert activity.death(-number).certain == certain
