import numpy as np
import pytest

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.profiling.agreement import Reference, check, difference, same_ranking
from placerd.pipeline.protocol.engine_setup import EngineSetup
from tests.support import engines, models
from tests.support.models import Builder, floats

OPENVINO = EngineSetup(engine="openvino")
VALUES = np.float32([10, 1, 0])


def reference_for(path):
    graph = models.open_graph(path)
    return graph, Reference(graph, StageSession(graph, (0, graph.block_count)))


@pytest.mark.parametrize(
    ("actual", "expected", "precision", "complaint"),
    [
        (VALUES + 9e-4, VALUES, "exact", None),
        (VALUES + 2e-3, VALUES, "exact", "is off by 0.002"),
        (VALUES + 9e-2, VALUES, "float16", None),
        (VALUES + 2e-1, VALUES, "float16", "is off by 0.2"),
        (np.float32([10, np.nan, 0]), VALUES, "exact", "is off by nan"),
        (np.float32([1, np.nan, -np.inf]), np.float32([1, np.nan, -np.inf]), "exact", None),
        (np.float32([2, np.inf]), np.float32([1, np.inf]), "exact", "is off by 1"),
        (VALUES, np.float32([10, 1, np.inf]), "exact", "has other values"),
        (np.int64([10**6, 4]), np.int64([10**6, 5]), "exact", "has other values"),
        (np.array([True]), np.array([True]), "exact", None),
        (np.zeros((0, 99), np.float32), np.zeros((0, 99), np.float32), "exact", None),
        (np.array(1.0), np.array(1.0), "exact", None),
        (VALUES[None], VALUES, "exact", "is float32[1, 3] and not float32[3]"),
        (VALUES.astype(np.float16), VALUES, "exact", "is float16[3] and not float32[3]"),
    ],
)
def test_only_rounding_is_no_difference(actual, expected, precision, complaint):
    assert difference(actual, expected, precision, by_row=True) == complaint


def test_a_detectors_boxes_do_not_hide_its_scores():
    expected = np.full((1, 5, 100), 640, np.float32)
    expected[0, 4] = 0.01
    actual = expected.copy()
    actual[0, 4] = 0.05
    assert difference(actual, expected, "exact", by_row=False) is None
    assert difference(actual, expected, "exact", by_row=True) == "is off by 0.04"


@pytest.mark.parametrize(
    ("order", "is_same"),
    [
        ([1, 0, *range(2, 100)], True),
        ([*range(99), 100], True),
        ([100, *range(1, 100)], False),
        ([1, 1, *range(2, 100)], False),
    ],
    ids=["two swapped", "another last", "another first", "one missing"],
)
def test_a_list_of_the_best_objects_may_differ_only_in_order_and_at_its_end(order, is_same):
    objects = np.random.default_rng(0).random((1, 101, 6), np.float32)
    assert same_ranking(objects[:, order], objects[:, :100], "exact") == is_same


def test_an_engine_that_repeats_its_first_answer_is_found_out(tmp_path):
    graph, reference = reference_for(models.tiny_cnn(tmp_path / "cnn.onnx"))
    stage = StageSession(graph, (0, 4), OPENVINO)
    assert (reference.fault_of(stage), reference.doubt("exact")) == (None, None)
    first = stage.run(reference.usual_frame)
    stage.run = lambda _frame: first
    assert "OpenVINO does not agree with ONNX Runtime: 'output'" in reference.fault_of(stage)


def test_an_open_size_is_tried_at_two_values(tmp_path):
    graph, reference = reference_for(models.tiny_cnn(tmp_path / "cnn.onnx", batch="batch"))
    stage = StageSession(graph, (0, 4), OPENVINO)
    run = stage.run
    stage.run = lambda frame: run({"input": frame["input"][:1]})
    assert "and not float32[2, 10]" in reference.fault_of(stage)


def test_outputs_that_are_always_blank_prove_nothing(tmp_path):
    b = Builder()
    b.Relu(b.Sub("input", b.constant(100)), name="objects")
    b.Neg("input", name="masks")
    path = b.save(tmp_path / "m.onnx", [floats("input", [8])], [floats("objects"), floats("masks")])
    assert "would not show" in reference_for(path)[1].doubt("exact")


def test_a_model_of_indices_is_left_to_the_engine_that_checks_them(tmp_path):
    _, reference = reference_for(models.tiny_transformer(tmp_path / "m.onnx", layers=1))
    assert "out of range" in reference.doubt("exact")


def test_only_the_stage_that_an_engine_cannot_build_has_a_fault(tmp_path):
    graph = models.open_graph(engines.partly_for_onnx_runtime(tmp_path / "m.onnx"))
    end = graph.block_count
    assert check(graph, (1, 2), OPENVINO) is None
    assert f"OpenVINO cannot load blocks 2:{end}" in check(graph, (2, end), OPENVINO)
