import itertools
import json
import types

import numpy as np
import pytest

from placerd.core.plan import CODECS_BY_PRECISION
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.pictures import PICTURE
from placerd.pipeline.profiling import cache, profiler
from placerd.pipeline.profiling.profiler import profile_model, remeasure_transfers, time_sample
from tests.support import models, resnet
from tests.support.models import Builder, floats, open_graph
from tests.support.system import placerd

BLOCK_CPU_MS = (4, 2, 1, 1)


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    monkeypatch.setattr(profiler, "BATCH_S", 0.001)


@pytest.fixture
def graph(tmp_path):
    return open_graph(models.tiny_cnn(tmp_path / "cnn.onnx"))


@pytest.fixture
def board(monkeypatch):
    """Clocks that move only with the blocks that run. Fusing saves a quarter of their time."""
    board = types.SimpleNamespace(cpu_s=0.0, duty=1.0, stalls_s=[], stalled_s=0.0, built=[])

    class Timed(StageSession):
        def __init__(self, graph, span, **options):
            super().__init__(graph, span, **options)
            board.built.append(span)

        def run(self, tensors, run=None):
            fused = self.span[1] - self.span[0] > 1
            board.cpu_s += sum(BLOCK_CPU_MS[slice(*self.span)]) * (0.75 if fused else 1) / 1000
            if fused and board.stalls_s:
                board.stalled_s += board.stalls_s.pop(0)
            return super().run(tensors, run)

    def wall_s():
        running_s = board.duty * 0.02
        pauses = board.cpu_s // running_s
        return board.cpu_s + pauses * (0.02 - running_s) + board.stalled_s

    clocks = types.SimpleNamespace(thread_time=lambda: board.cpu_s, perf_counter=wall_s)
    monkeypatch.setattr(profiler, "time", clocks)
    monkeypatch.setattr(profiler, "StageSession", Timed)
    monkeypatch.setattr(profiler, "BATCH_S", 0.1)
    return board


def times_ms(profile):
    return [block.time_ms for block in profile.blocks]


def test_blocks_add_up_to_the_fused_whole_despite_a_stall(graph, board):
    board.stalls_s = [0, 0, 0.5]
    assert times_ms(profile_model(graph)) == pytest.approx([3, 1.5, 0.75, 0.75])


def test_a_board_that_is_slowed_by_pauses_slows_every_block_and_the_peers_sample_alike(
    graph, board
):
    board.duty = 0.25
    assert times_ms(profile_model(graph)) == pytest.approx([12, 6, 3, 3], rel=0.1)
    assert time_sample(graph) == ((0, 4), pytest.approx(24, rel=0.1))


def test_a_model_too_large_for_memory_is_timed_in_pieces_that_fit(graph, board):
    limit_bytes = graph.memory_bytes((0, 2))
    profile = profile_model(graph, memory_limit_bytes=limit_bytes)
    assert times_ms(profile) == pytest.approx([3, 1.5, 0.75, 0.75])
    assert "timed in 2 pieces" in profile.note
    assert time_sample(graph, memory_limit_bytes=limit_bytes)[0] != (0, 4)
    assert max(map(graph.memory_bytes, board.built)) <= limit_bytes


def test_a_block_too_large_for_memory_is_estimated_and_never_built(tmp_path, board):
    b = Builder()
    x = "input"
    for widths in itertools.pairwise([8, 8, 300, 300, 8]):
        x = b.Relu(b.dense(x, *widths))
    graph = open_graph(b.save(tmp_path / "wide.onnx", [floats("input", [1, 8])], [floats(x)]))
    profile = profile_model(graph, memory_limit_bytes=100_000, cache_dir=tmp_path / "cache")
    assert not any(start <= 2 < end for start, end in board.built)
    assert profile.blocks[2].time_ms == max(times_ms(profile))
    assert [block.output_bytes for block in profile.blocks] == [32, 1200, 1200, 32]
    assert "estimated times: 2." in profile.note
    assert not (tmp_path / "cache").exists()


def test_with_no_room_for_any_block_the_sizes_are_given(graph):
    with pytest.raises(ModelError, match="no block of cnn fits in memory: the smallest needs"):
        profile_model(graph, memory_limit_bytes=10)


def test_inputs_too_large_for_memory_are_not_made(tmp_path):
    graph = open_graph(
        models.tiny_cnn(tmp_path / "cnn.onnx", batch="n"), {"input": (10**9, 3, 32, 32)}
    )
    with pytest.raises(ModelError, match="do not fit in memory"):
        profile_model(graph, memory_limit_bytes=1 << 60)


def test_every_split_has_every_codec(graph):
    profile = profile_model(graph, clock_ratio=0.5)
    assert [tuple(costs) for costs in profile.transfers] == [CODECS_BY_PRECISION["int8"]] * 5
    assert [block.output_bytes for block in profile.blocks] == [65536, 65536, 64, 40]
    assert (profile.clock_ratio, profile.picture_size, profile.note) == (0.5, (32, 32), None)


def test_an_uncuttable_model_is_one_block_with_a_note(tmp_path):
    profile = profile_model(open_graph(models.uncuttable(tmp_path / "model.onnx")))
    assert profile.block_count == 1
    assert "runs whole" in profile.note


def test_guessed_sizes_are_noted_and_given_ones_are_used(tmp_path):
    path = models.tiny_transformer(tmp_path / "model.onnx", layers=1)
    assert "'tokens' as [1, 64]" in profile_model(open_graph(path)).note
    given = profile_model(open_graph(path, {"tokens": (2, 5), "mask": (2, 5)}))
    assert (given.note, given.picture_size, given.blocks[-1].output_bytes) == (None, None, 160)


def test_sizes_at_which_the_model_fails_point_to_the_setting(tmp_path):
    graph = open_graph(models.tiny_transformer(tmp_path / "model.onnx"), {"tokens": (1, 5)})
    with pytest.raises(ModelError, match=r"pipeline\.input_shapes sets others"):
        profile_model(graph)


def test_a_profile_is_recalled_with_its_own_clock_until_the_conditions_change(
    graph, board, tmp_path
):
    first = profile_model(graph, cache_dir=tmp_path, clock_ratio=0.5)
    board.built.clear()
    assert profile_model(graph, cache_dir=tmp_path, clock_ratio=1.0) == first
    assert not board.built
    profile_model(graph, cache_dir=tmp_path, threads=2)
    assert board.built


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:100],
        lambda text: text.replace('"version":1', '"version":2'),
        lambda text: text.replace('"model_id":"', '"model_id":"0'),
    ],
    ids=["cut short", "another format", "another model"],
)
def test_an_unusable_cached_profile_is_replaced(graph, tmp_path, spoil):
    profile_model(graph, cache_dir=tmp_path / "cache", clock_ratio=0.5)
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_text(spoil(cached.read_text()))
    assert profile_model(graph, cache_dir=tmp_path / "cache").clock_ratio == 1
    assert json.loads(cached.read_text())["profile"]["clock_ratio"] == 1


def test_the_cache_is_bounded_and_may_be_unwritable(graph, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "MAX_PROFILES", 2)
    for threads in (1, 2, 3):
        profile_model(graph, threads=threads, cache_dir=tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert profile_model(graph, cache_dir=tmp_path / "cnn.onnx" / "cache").blocks
    assert "cannot save" in caplog.text


def test_made_up_inputs_compress_like_a_photograph_and_a_real_one_is_priced_as_its_file(tmp_path):
    (tmp_path / "resnet.onnx").symlink_to(resnet.pretrained_resnet18())
    graph = open_graph(tmp_path / "resnet.onnx")
    guessed = profile_model(graph)
    cat = np.fromfile(resnet.cat_picture(), np.uint8)
    real = remeasure_transfers(guessed, graph, {PICTURE: cat})
    assert real.transfers[0]["raw"].wire_bytes == pytest.approx(cat.size, abs=100)
    assert times_ms(real) == times_ms(guessed)
    for before, after in zip(guessed.transfers[1:], real.transfers[1:], strict=True):
        for codec in ("zstd", "int8_zstd"):
            assert before[codec].wire_bytes == pytest.approx(after[codec].wire_bytes, rel=0.3)


def test_the_command_prints_json_or_a_table(tmp_path):
    path = models.tiny_cnn(tmp_path / "cnn.onnx", batch="batch")
    options = ("--json", "--no-race", "--input-shape", "input=2x3x32x32")
    report = json.loads(placerd("profile", path, *options).stdout)
    assert [block["output_bytes"] for block in report["blocks"]] == [131072, 131072, 128, 80]
    assert all(block["time_ms"] > 0 and block["memory_bytes"] > 0 for block in report["blocks"])
    table = placerd("profile", path, "--no-race").stdout
    assert "takes 'input': float32[any, 3, 32, 32]" in table
    assert [line.split()[0] for line in table.splitlines()[-6:]] == ["split", *"01234"]


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [((), 1, "No such file"), (("--input-shape", "x=1,0"), 2, "not a shape")],
)
def test_the_command_explains_mistakes(tmp_path, options, status, complaint):
    done = placerd("profile", tmp_path / "absent.onnx", *options)
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
