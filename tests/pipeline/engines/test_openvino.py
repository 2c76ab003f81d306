import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from placerd.pipeline.engines.run_watch import Run, RunEndedError, RunWatch
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.profiling.inputs import noisy_inputs
from placerd.pipeline.protocol.engine_setup import EngineSetup
from tests.support import hostile, models
from tests.support.models import Builder, assert_same_outputs, floats, integers, random_frame
from tests.support.waiting import wait_for

OPENVINO = EngineSetup(engine="openvino")

TRY_OUT = """
import os, sys
from placerd.pipeline.engines import openvino

def refuse(event, _):
    if event.startswith(("socket.", "os.fork")):
        print(event, flush=True)
        os._exit(1)

sys.addaudithook(refuse)
openvino.try_out()
print([name for name in sys.modules if "telemetry" in name])
"""

# OpenVINO's bindings import NumPy when they first meet an array. A slow import is a busy board.
FIRST_FRAMES_AT_ONCE = """
import builtins, pathlib, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from placerd.pipeline.protocol.engine_setup import EngineSetup
from tests.support import models

graph = models.open_graph(models.uncuttable(pathlib.Path(sys.argv[1])))
stage = models.StageSession(graph, (0, 1), EngineSetup(engine="openvino", parallel_frames=2))
plain = builtins.__import__
builtins.__import__ = lambda *args, **options: time.sleep(0.02) or plain(*args, **options)
list(ThreadPoolExecutor(2).map(stage.run, [{"input": np.ones(8, np.float32)}] * 2))
"""


@pytest.fixture
def path(tmp_path):
    return models.tiny_cnn(tmp_path / "cnn.onnx")


@pytest.mark.parametrize(
    "build", [models.tiny_necked, models.tiny_residual, partial(models.tiny_transformer, layers=1)]
)
def test_the_engines_can_take_turns_at_every_cut(tmp_path, build):
    path = build(tmp_path / "model.onnx")
    graph = models.open_graph(path)
    frame, end = noisy_inputs(graph), graph.block_count
    expected = models.whole_model(path)(frame)
    assert_same_outputs(StageSession(graph, (0, end), OPENVINO).run(frame), expected)
    for setups in itertools.permutations([OPENVINO, EngineSetup()]):
        tensors = frame
        for block, setup in zip(range(end), itertools.cycle(setups)):
            tensors = StageSession(graph, (block, block + 1), setup).run(tensors)
        assert_same_outputs(tensors, expected)


@pytest.mark.parametrize("lone_threads", [1, 2])
def test_frames_side_by_side_keep_their_own_inputs_and_outputs(path, lone_threads):
    setup = EngineSetup(engine="openvino", parallel_frames=2, lone_threads=lone_threads)
    stage, whole = StageSession(models.open_graph(path), (0, 4), setup), models.whole_model(path)
    frames = [random_frame(seed) for seed in range(40)]
    for frame in frames[::3]:
        frame["input"].flags.writeable = False  # As they come off the wire.
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(stage.run, frames))
    for seed, (frame, result) in enumerate(zip(frames, results, strict=True)):
        assert np.array_equal(frame["input"], random_frame(seed)["input"])
        assert_same_outputs(result, whole(frame))


def test_the_first_frames_of_a_process_may_come_at_once(tmp_path, pytestconfig):
    command = [sys.executable, "-c", FIRST_FRAMES_AT_ONCE, tmp_path / "twice.onnx"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=60)


def test_a_stage_outlives_its_graph_and_the_stored_file(path):
    graph = models.open_graph(path)
    graph.package.file.path.unlink()
    stage = StageSession(graph, (0, 4), OPENVINO)
    del graph
    assert_same_outputs(stage.run(random_frame()), models.whole_model(path)(random_frame()))


def test_a_wrong_frame_fails_alone(path):
    stage = StageSession(models.open_graph(path), (0, 4), OPENVINO)
    with pytest.raises(ModelError, match="blocks 0:4 of cnn failed"):
        stage.run(random_frame(size=5))
    assert_same_outputs(stage.run(random_frame()), models.whole_model(path)(random_frame()))


def test_half_precision_never_gives_an_overflow_as_an_answer(tmp_path):
    graph = models.open_graph(models.uncuttable(tmp_path / "twice.onnx"))
    stage = StageSession(graph, (0, 1), EngineSetup(engine="openvino", compute_precision="float16"))
    assert stage.run({"input": np.float32([1.5])})["output"] == 3
    with pytest.raises(ModelError, match="overflowed"):
        stage.run({"input": np.float32([3e38])})


@pytest.mark.parametrize("count", [(1 << 32) + 5, hostile.ENDLESS, -(1 << 32) + 5])
def test_an_integer_is_never_cut_to_32_bits(tmp_path, count):
    graph = models.open_graph(hostile.looping(tmp_path / "loop.onnx"))
    stage = StageSession(graph, (0, graph.block_count), OPENVINO)
    assert stage.run(hostile.loop_frame(3))["output"][0] == 3
    with pytest.raises(ModelError, match="'count' has a value outside"):
        stage.run(hostile.loop_frame(count))


@pytest.mark.parametrize("token", [300, -301])
def test_a_token_beyond_the_vocabulary_is_never_read_as_zeros(tmp_path, token):
    b = Builder()
    b.Gather(b.constant(np.arange(600).reshape(300, 2)), "tokens", name="output")
    path = b.save(tmp_path / "table.onnx", [integers("tokens", [2])], [floats("output")])
    stage = StageSession(models.open_graph(path), (0, 1), OPENVINO)
    assert stage.run({"tokens": np.int64([299, -300])})["output"].tolist() == [[598, 599], [0, 1]]
    with pytest.raises(ModelError, match="outside -300 to 299"):
        stage.run({"tokens": np.int64([1, token])})


def test_a_long_run_can_be_ended(tmp_path):
    b, x = Builder(), "input"
    for _ in range(100):
        x = b.MatMul(x, x)
    b.Relu(x, name="output")
    path = b.save(tmp_path / "slow.onnx", [floats("input", ["n", "n"])], [floats("output")])
    graph = models.open_graph(path, {"input": (2, 2)})
    stage, watch = StageSession(graph, (0, graph.block_count), OPENVINO), RunWatch(0.01)

    def run(size):
        with Run(watch, usual_s=1, model_id="m") as run:
            return stage.run({"input": np.eye(size, dtype=np.float32)}, run)["output"]

    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(run, 1024)
        wait_for(lambda: watch.tick(time.monotonic()) or long.done())
    with pytest.raises(RunEndedError, match="max_run_s"):
        long.result()
    assert run(2).tolist() == [[1, 0], [0, 1]]


def test_it_reports_to_nobody_and_leaves_the_home_folder_alone(tmp_path):
    # Its telemetry is off where CI is set, whatever placerd does.
    environment = {k: v for k, v in os.environ.items() if k != "CI"} | {"HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", TRY_OUT], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr
    assert list(tmp_path.iterdir()) == []
