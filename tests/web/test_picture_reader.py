import asyncio

import numpy as np

from placerd.pipeline.protocol.description import (
    Description,
    OutputFormat,
    Preprocessing,
    TaskSettings,
    TensorDescription,
)
from placerd.web.picture_reader import PictureReader
from placerd.web.worker_client import Answer

CLASSIFIER = Description(
    name="m",
    inputs=(TensorDescription("input", "float32", (1, 3, 8, 8)),),
    outputs=(TensorDescription("output", "float32", (1, 2)),),
    task="classify",
    labels={0: "cat", 1: "dog"},
    picture_size=(8, 8),
    preprocessing=Preprocessing(),
    output_format=OutputFormat(),
    settings=TaskSettings(),
)


class Worker:
    """Each caller that has to wait for a description gives up, as Frigate does near its timeout."""

    caller = None

    async def infer(self, *_, **__):
        return Answer({"output": np.float32([[0.25, 0.75]])}, "1", 0.19)

    async def describe(self, *_, **__):
        self.caller.cancel()
        await asyncio.sleep(0)
        return CLASSIFIER


def test_a_caller_that_gives_up_leaves_the_decoder_for_the_next():
    async def outcomes():
        reader, callers = PictureReader(worker := Worker()), []
        for _ in range(2):
            pixels = np.zeros((8, 8, 3), np.uint8)
            worker.caller = asyncio.create_task(reader.read("m", pixels, (8, 8), max_wait_s=1))
            callers.append(worker.caller)
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)
        return callers

    first, second = asyncio.run(outcomes())
    assert first.cancelled()
    assert second.result().result[0]["label"] == "dog"
