import pytest

from placerd.pipeline.engines.run_size import RunSize
from tests.support import hostile, models


def whole(path):
    graph = models.open_graph(path)
    return RunSize(graph, (0, graph.block_count))


def test_a_frame_of_the_usual_size_needs_room_only_for_its_outputs(tmp_path):
    size = whole(hostile.amplifying(tmp_path / "m.onnx", output_mib=16))
    assert size.extra_bytes({"input": (1,)}, ample_bytes=0) == 16 << 20


def test_a_larger_picture_needs_room_for_two_layers_at_once(tmp_path):
    size = whole(models.tiny_cnn(tmp_path / "m.onnx", size="side", channels=16))
    layer_bytes = 16 * 2000 * 2000 * 4
    assert 2 <= size.extra_bytes({"input": (1, 3, 2000, 2000)}, ample_bytes=0) / layer_bytes <= 4


@pytest.mark.parametrize("batch", [1, 0])
def test_attention_needs_the_square_of_its_sequence(tmp_path, batch):
    size = whole(models.tiny_transformer(tmp_path / "m.onnx"))
    shapes = dict.fromkeys(("tokens", "mask"), (batch, 20_000))
    scores_bytes = 20_000**2 * 4
    exact_bytes = size.extra_bytes(shapes, ample_bytes=0)
    assert 2 <= exact_bytes / scores_bytes <= 4
    assert size.extra_bytes(shapes, ample_bytes=1 << 62) >= exact_bytes
