import collections
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.engines.stages_int8 import make_ends_unsigned
from placerd.pipeline.model.cuts import MAX_BLOCKS
from placerd.pipeline.model.errors import InputError, ModelError
from placerd.pipeline.profiling.inputs import made_up_inputs
from tests.support import models
from tests.support.models import Builder, floats, open_graph, random_frame


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check_every_split(path, frames=None):
    graph = open_graph(path)
    models.assert_splits_everywhere(
        graph, frames or [made_up_inputs(graph)], models.whole_model(path)
    )
    return graph


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def fused_operators(graph, span, path):
    """What is left after ONNX Runtime's fusions, apart from changes of layout."""
    model = graph.extract(span)
    make_ends_unsigned(model.graph, graph.package.model.graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(path.parent / "store"))
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    layout = ("Reorder", "Transpose")
    return collections.Counter(n.op_type for n in nodes if not n.op_type.startswith(layout))


def quantised(path, **options):
    class Frames(quantization.CalibrationDataReader):
        frames = iter([random_frame(seed, size=16) for seed in range(4)])

        def get_next(self):
            return next(self.frames, None)

    b = Builder()
    x = b.Relu(b.conv("input", 3, 16))
    for _ in range(2):
        x = b.Relu(b.Add(x, b.conv(b.Relu(b.conv(x, 16, 16)), 16, 16)))
    b.conv(x, 16, 16)
    b.Identity(b.nodes[-1].output[0], name="output")
    plain = b.save(
        path.with_name("float.onnx"), [floats("input", [1, 3, 16, 16])], [floats("output")]
    )
    quantization.quantize_static(plain, path, Frames(), **options)
    return path


def test_a_cnn_is_cut_after_each_activation(path):
    graph = check_every_split(models.tiny_cnn(path))
    assert [cut[0].split("_")[-1] for cut in graph.package.cuts[1:-1]] == [
        "Relu",
        "Relu",
        "Flatten",
    ]


def test_a_neck_carries_skips_late_inputs_and_early_outputs_across_cuts(path):
    graph = check_every_split(models.tiny_necked(path))
    assert {"offset", "early"} < set(graph.package.cuts[-2])
    assert max(map(len, graph.package.cuts)) == 4


def test_a_model_is_cut_after_operators_that_only_onnx_runtime_knows(path):
    b, x = Builder(), "input"
    for _ in range(3):
        x = b.Gelu(b.dense(x, 16, 16), domain="com.microsoft")
    b.dense(x, 16, 4, name="output")
    b.save(path, [floats("input", [1, 16])], [floats("output", [1, 4])])
    edit(path, lambda model: model.opset_import.append(helper.make_opsetid("com.microsoft", 1)))
    assert check_every_split(path).block_count == 4


def test_a_transformer_splits_at_any_batch_size_and_length(path):
    rng = np.random.default_rng(0)
    frames = [
        {"tokens": rng.integers(0, 50, shape), "mask": (rng.random(shape) < 0.8).astype(np.int64)}
        for shape in [(1, 5), (3, 17)]
    ]
    assert check_every_split(models.tiny_transformer(path), frames).block_count > 8


def test_a_branch_stays_whole_and_gets_the_outer_tensors_that_it_reads(path):
    frames = [{"input": np.full((1, 32), sign, np.float32)} for sign in (1, -1)]
    graph = check_every_split(models.tiny_branching(path), frames)
    assert len(graph.crossing(2)) == 3
    assert [node.op_type for node in graph.extract((2, 3)).graph.node] == ["If"]


def test_a_loop_stays_whole(path):
    b, body = Builder(), Builder(1, prefix="body")
    start = b.Relu(b.dense("input", 32, 32))
    body.Tanh(body.Add(body.dense("state", 32, 32), start), name="next")
    body.Identity("going", name="still_going")
    going, still = (
        helper.make_tensor_value_info(n, TensorProto.BOOL, []) for n in ("going", "still_going")
    )
    inner = body.graph(
        [models.integers("turn", []), going, floats("state", [1, 32])],
        [still, floats("next", [1, 32])],
    )
    looped = b.Loop(b.constant(3, np.int64), b.constant(True, bool), start, body=inner)
    b.dense(looped, 32, 4, name="output")
    assert (
        check_every_split(b.save(path, [floats("input", [1, 32])], [floats("output")])).block_count
        == 3
    )


def test_a_sequence_of_tensors_never_crosses_a_cut(path):
    b = Builder()
    sequence = b.SequenceConstruct(b.dense("input", 8, 8), "input")
    first = b.Relu(b.dense(b.SequenceAt(sequence, b.constant(0, np.int64)), 8, 8))
    second = b.SequenceAt(sequence, b.constant(1, np.int64))
    b.dense(b.Add(b.Relu(b.dense(first, 8, 8)), second), 8, 8, name="output")
    graph = check_every_split(b.save(path, [floats("input", [1, 8])], [floats("output")]))
    assert graph.block_count > 1
    assert not any(sequence in cut for cut in graph.package.cuts)


def test_no_cut_separates_a_convolution_from_its_norm_and_activation(path):
    graph = open_graph(models.tiny_cnn(path))
    for split in (1, 2, 3):
        fused = fused_operators(graph, (0, split), path) + fused_operators(graph, (split, 4), path)
        assert fused["Conv"] + fused["FusedConv"] + fused["NhwcFusedConv"] == 3
        assert fused["BatchNormalization"] == fused["Relu"] == 0


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_model_is_cut_at_its_bytes_and_stays_in_integer_kernels(
    path, form, activations
):
    quantised(
        path,
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
    )
    graph = check_every_split(path, [random_frame(seed, size=16) for seed in range(3)])
    end = graph.block_count
    assert end == 6
    whole = fused_operators(graph, (0, end), path)["QLinearConv"]
    for split in range(1, end):
        assert {spec.dtype for spec in graph.crossing(split)} <= {"uint8", "int8"}
        parts = [fused_operators(graph, span, path) for span in ((0, split), (split, end))]
        assert (parts[0] + parts[1])["QLinearConv"] >= whole > 0


def test_a_dynamically_quantised_transformer_splits(path):
    quantization.quantize_dynamic(models.tiny_transformer(path.with_name("float.onnx")), path)
    assert check_every_split(path).block_count > 4


@pytest.mark.parametrize("opset", [6, 7, 9])
def test_old_opsets_with_weights_listed_as_inputs_split(path, opset):
    b = Builder()
    b.conv(b.Relu(b.conv("input", 3, 16)), 16, 16)
    b.Relu(b.nodes[-1].output[0], name="output")
    ends = [floats("input", [1, 3, 32, 32])], [floats("output", [1, 16, 32, 32])]
    run_whole = models.whole_model(b.save(path, *ends))
    b.save(path, ends[0] + [floats(w.name, list(w.dims)) for w in b.weights], ends[1], opset=opset)
    edit(path, lambda model: setattr(model, "ir_version", 3))
    graph = open_graph(path)
    assert ([spec.name for spec in graph.inputs], graph.block_count) == (["input"], 2)
    models.assert_splits_everywhere(graph, [random_frame()], run_whole)


def test_local_functions_are_cut_inside(path):
    def wrap(model):
        graph = model.graph
        names = ["input", *(weight.name for weight in graph.initializer)]
        model.functions.append(
            helper.make_function("local", "Net", names, ["output"], graph.node, model.opset_import)
        )
        del graph.node[:]
        graph.node.append(helper.make_node("Net", names, ["output"], domain="local"))
        model.opset_import.append(helper.make_opsetid("local", 1))

    edit(models.tiny_cnn(path), wrap)
    assert check_every_split(path).block_count == 4


def test_weights_in_constant_nodes_and_in_typed_fields_are_kept_out_of_the_graph(path):
    def inline(model):
        for weight in model.graph.initializer:
            values = numpy_helper.to_array(weight).flatten()
            typed = helper.make_tensor("", TensorProto.FLOAT, weight.dims, values)
            model.graph.node.insert(0, helper.make_node("Constant", [], [weight.name], value=typed))
        del model.graph.initializer[:]

    edit(models.tiny_cnn(path), inline)
    assert check_every_split(path).package.model.ByteSize() < path.stat().st_size / 3


def test_nodes_out_of_order_and_dead_nodes_do_no_harm(path):
    def disorder(model):
        model.graph.node.reverse()
        model.graph.node.append(helper.make_node("Relu", ["input"], ["unused"]))

    edit(models.tiny_cnn(path), disorder)
    assert check_every_split(path).block_count == 4


@pytest.mark.parametrize("opening", [{"dim_param": "batch"}, {"dim_value": -1}])
def test_stale_shapes_in_a_file_whose_batch_was_opened_by_hand_are_ignored(path, opening):
    model = onnx.shape_inference.infer_shapes(onnx.load(models.tiny_cnn(path)))
    run_whole = models.whole_model(models.tiny_cnn(path, batch="batch"))
    model.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(
        onnx.TensorShapeProto.Dimension(**opening)
    )
    onnx.save(model, path)
    frame = {"input": np.concatenate([random_frame(seed)["input"] for seed in range(3)])}
    models.assert_splits_everywhere(open_graph(path), [frame], run_whole)


def test_shapes_are_found_when_the_file_also_describes_its_weights(path):
    def describe(model):
        model.graph.value_info.extend(floats(w.name, list(w.dims)) for w in model.graph.initializer)

    edit(models.tiny_cnn(path), describe)
    assert open_graph(path).crossing(1)[0].shape == (1, 16, 32, 32)


def test_outputs_may_be_constants_or_inputs_and_inputs_may_be_unused(path):
    b = Builder()
    b.dense(b.Relu(b.dense("input", 8, 8)), 8, 8, name="output")
    b.Neg(b.constant([1, 2]), name="anchors")
    inputs = [floats("input", [1, 8]), floats("unused", [2])]
    b.save(path, inputs, [floats("output"), floats("anchors"), floats("input", [1, 8])])
    assert check_every_split(path).block_count == 2


def test_a_model_that_only_passes_its_input_on_runs(path):
    ends = [floats("input", [2])]
    graph = open_graph(Builder().save(path, ends, ends))
    assert StageSession(graph, (0, 1)).run({"input": np.float32([1, 2])})["input"].tolist() == [
        1,
        2,
    ]


def test_random_numbers_are_drawn_once_for_all_stages(path):
    b = Builder()
    noise = b.RandomNormal(shape=[1, 8])
    early = b.Add(b.Mul(b.Relu(b.dense("input", 8, 8)), b.constant(0)), noise)
    identity = b.MatMul(b.Abs(early), b.constant(np.eye(8)))
    b.Sub(b.MatMul(b.Abs(identity), b.constant(np.eye(8))), b.Abs(noise), name="output")
    graph = open_graph(b.save(path, [floats("input", [1, 8])], [floats("output")]))
    tensors = made_up_inputs(graph)
    for span in itertools.pairwise(range(graph.block_count + 1)):
        tensors = StageSession(graph, span).run(tensors)
    assert graph.block_count == 3
    assert not tensors["output"].any()


def test_a_long_model_is_thinned_evenly_to_its_narrow_places(path):
    b = Builder()
    x = "input"
    for _ in range(60):
        x = b.Tanh(b.Add(x, b.dense(b.Relu(b.dense(x, 8, 32)), 32, 8)))
    graph = open_graph(b.save(path, [floats("input", [1, 8])], [floats(x)]))
    assert MAX_BLOCKS - 2 <= graph.block_count <= MAX_BLOCKS
    assert {len(cut) for cut in graph.package.cuts} == {1}
    assert max(e.work for e in graph.estimates) <= 2.5 * np.mean([e.work for e in graph.estimates])


def test_block_numbers_do_not_depend_on_the_input_shapes(path):
    models.tiny_transformer(path, layers=6)
    short, long = (open_graph(path, {"tokens": (1, n), "mask": (1, n)}) for n in (2, 500))
    assert (short.model_id, short.package.cuts) == (long.model_id, long.package.cuts)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from("dram"), st.integers(0), st.integers(0)), min_size=1, max_size=14
    )
)
def test_any_tangle_of_layers_splits_correctly(tmp_path_factory, layers):
    b = Builder()
    names = ["input", "other"]
    for kind, first, second in layers:
        x, y = names[-1 - first % min(3, len(names))], names[second % len(names)]
        make = {
            "d": (b.dense, x, 8, 8),
            "r": (b.Sigmoid, x),
            "a": (b.Add, x, y),
            "m": (b.MatMul, x, y),
        }
        names.append(make[kind][0](*make[kind][1:]))
    outputs = [floats(name) for name in dict.fromkeys([names[-1], names[2 + len(layers) // 2]])]
    path = tmp_path_factory.mktemp("tangle") / "model.onnx"
    check_every_split(b.save(path, [floats(name, [8, 8]) for name in names[:2]], outputs))


@pytest.mark.parametrize(
    ("frame", "described"),
    [
        ({}, "nothing"),
        ({"image": np.zeros((1, 3, 32, 32), np.float32)}, "'image': float32[1, 3, 32, 32]"),
        ({"input": np.zeros((1, 3, 32, 32))}, "'input': float64[1, 3, 32, 32]"),
        ({"input": np.zeros((3, 32, 32), np.float32)}, "'input': float32[3, 32, 32]"),
        ({"input": np.zeros((1, 3, 32, 31), np.float32)}, "'input': float32[1, 3, 32, 31]"),
    ],
)
def test_a_wrong_frame_is_told_what_was_expected(path, frame, described):
    graph = open_graph(models.tiny_cnn(path, batch="batch"))
    graph.check_inputs(random_frame())
    with pytest.raises(InputError) as refusal:
        graph.check_inputs(frame)
    assert str(refusal.value) == f"expected 'input': float32[any, 3, 32, 32], but got {described}"


@pytest.mark.parametrize("shapes", [{"image": (1, 3, 32, 32)}, {"input": (1, 3, 64, 64)}])
def test_input_shapes_that_contradict_the_model_are_refused(path, shapes):
    with pytest.raises(ModelError, match=r"which takes 'input': float32\[1, 3, 32, 32\]"):
        open_graph(models.tiny_cnn(path), shapes)
