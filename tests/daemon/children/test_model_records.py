import signal

import pytest

from placerd.daemon.children.model_records import Succession
from placerd.pipeline.client_session import GIVE_UP_AFTER_DEATHS
from placerd.pipeline.protocol.messages import (
    ModelInService,
    ModelLoading,
    ModelSettings,
    Revision,
    RunStuck,
    Survived,
    Trying,
    WorkerSettings,
)

WORKER = WorkerSettings(node="a", state_dir="")
OLD = Revision(id="1", settings=ModelSettings(path="a.onnx"), model_id="1")
NEW = ModelSettings(path="a.onnx", reloads=1)


def crashes_while_loading(succession, count, *events):
    refusals = []
    for _ in range(count):
        succession.note(ModelLoading("birds", NEW))
        for event in events:
            succession.note(event)
        refusals.append(succession.note(-signal.SIGSEGV))
    return refusals


@pytest.mark.parametrize("is_swap", [True, False])
def test_a_file_that_keeps_killing_the_worker_is_refused_for_the_sake_of_the_others(is_swap):
    succession = Succession()
    succession.note_names(["birds"] if is_swap else ["birds", "people"])
    succession.note(ModelInService("birds" if is_swap else "people", OLD, profile=None))
    first, second = crashes_while_loading(succession, 2)
    assert first is None
    assert (second.is_swap, "Segmentation fault" in second.error) == (is_swap, True)
    briefed = succession.brief(WORKER)
    assert (briefed.refusals, list(briefed.revisions.values())) == ({"birds": second}, [OLD])


@pytest.fixture
def beside_people():
    succession = Succession()
    succession.note_names(["birds", "people"])
    succession.note(ModelInService("people", OLD, profile=None))
    return succession


FRAME = Trying(OLD.model_id, (0, 4), frame_crc=7)


@pytest.mark.parametrize("cause", [FRAME, RunStuck("a frame's run would not end")])
def test_one_deadly_frame_does_not_cost_the_model_that_is_loading(beside_people, cause):
    assert not any(crashes_while_loading(beside_people, GIVE_UP_AFTER_DEATHS, cause))


@pytest.mark.parametrize(
    ("events", "deaths"),
    [([FRAME], 10), ([FRAME, Survived(FRAME)], 2), ([Trying("new", (0, 4), frame_crc=7)], 2)],
)
def test_frames_do_not_excuse_a_deadly_file_for_ever(beside_people, events, deaths):
    assert crashes_while_loading(beside_people, deaths, *events)[-1]


def test_a_nodes_only_model_is_tried_again_and_again():
    succession = Succession()
    succession.note_names(["birds"])
    assert crashes_while_loading(succession, 9) == [None] * 9


def test_a_model_that_was_removed_does_not_come_back_with_a_new_worker():
    succession = Succession()
    succession.note_names(["birds"])
    succession.note(ModelInService("birds", OLD, profile=None))
    succession.note_names([])
    succession.note_names(["birds"])
    assert succession.brief(WORKER).revisions == {}
