"""What it costs to turn a detector's output into a result, beside running the detector.

The model is a YOLO11n at 320 pixels that finds about ten objects. Times are CPU time on one thread,
taken straight after each run of the model, when the caches are as cold as they are in a node.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from placerd.pipeline.describe import describe
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.result_decoder import ResultDecoder
from tests.support import resnet
from tests.support.ultralytics_exports import exported

FRAMES = 100


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        graph = store.open(store.add(exported("yolo11n-ten")))
        session = StageSession(graph, (0, graph.block_count))
    description = describe(graph, TaskSettings())
    picture = {PICTURE: np.fromfile(resnet.cat_picture(), np.uint8)}
    inputs = preprocess(picture, graph, description.preprocessing)
    decoder, runs_s, reads_s = ResultDecoder(description), [], []
    for _ in range(FRAMES):
        started_s = time.thread_time()
        outputs = session.run(inputs)
        ran_s = time.thread_time()
        found = decoder.read(outputs, name=None, size=decoder.input_size)
        reads_s.append(time.thread_time() - ran_s)
        runs_s.append(ran_s - started_s)
    run_s, read_s = statistics.median(runs_s), statistics.median(reads_s)
    print(
        f"Measured: {len(found)} objects in {1e3 * read_s:.2f} ms, "
        f"which is {read_s / run_s:.1%} of the model's {1e3 * run_s:.1f} ms."
    )


if __name__ == "__main__":
    main()
