"""Measures a model on real boards: under the kernel's governor alone, or through placerd.

docs/two-pis.md gives the procedure. Both ways run the same frames, flat out.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from placerd.controllers.board import Board
from placerd.core.errors import PlacerdError
from placerd.daemon.commands.control_socket import request
from placerd.daemon.config.config import Config
from placerd.daemon.config.file import load_config
from placerd.pipeline import Client

LOOK_PERIOD_S = 1.0


class Look(NamedTuple):
    node: str
    temperature_c: float | None
    throttled: bool


class Way(NamedTuple):
    outputs: Iterator[object]
    look: Callable[[], list[Look]]


@contextlib.contextmanager
def under_ondemand(config: Config, model: Path, frames: Iterator[dict]) -> Iterator[Way]:
    """One plain session with ONNX Runtime's defaults. It refuses to run beside the service."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    with Board(
        root=config.hardware.root,
        runtime_dir=config.node.runtime_dir,
        temperature_sensors=config.hardware.temperature_sensors,
        vcgencmd=config.hardware.vcgencmd,
        dry_run=True,
    ) as board:

        def look() -> list[Look]:
            reading = board.sense(time.monotonic())
            return [Look(config.node.id, reading.temperature_c, bool(reading.throttled))]

        yield Way((session.run(None, frame) for frame in frames), look)


@contextlib.contextmanager
def through_placerd(config: Config, _model: Path, frames: Iterator[dict]) -> Iterator[Way]:
    def look() -> list[Look]:
        status = request(config.node.control_socket, {"command": "status"})["result"]
        boards = (status, *status["peers"])
        return [Look(b["node"], b["temperature_c"], bool(b["throttled"])) for b in boards]

    with Client(str(config.node.frame_socket)) as client:
        yield Way(client.stream(frames), look)


def measure(way: Way, seconds: float) -> tuple[list[float], list[Look]]:
    """When each result came, and what the boards showed. Time starts at the first result."""
    next(way.outputs)
    started_s, looked_s = time.monotonic(), -LOOK_PERIOD_S
    results_s, looks = [], []
    for _ in way.outputs:
        elapsed_s = time.monotonic() - started_s
        if elapsed_s > seconds:
            break
        results_s.append(elapsed_s)
        if elapsed_s - looked_s >= LOOK_PERIOD_S:
            looked_s = elapsed_s
            looks += way.look()
    return results_s, looks


def report(results_s: list[float], looks: list[Look], seconds: float) -> Iterator[str]:
    late = sum(result_s > 0.75 * seconds for result_s in results_s)
    yield f"{len(results_s) / seconds:.2f} frames/s; {4 * late / seconds:.2f} in the last quarter"
    for node in dict.fromkeys(look.node for look in looks):
        own = [look for look in looks if look.node == node]
        known_c = [look.temperature_c for look in own if look.temperature_c is not None]
        heat = (
            f"from {known_c[0]:.0f} °C, at most {max(known_c):.0f} °C" if known_c else "no sensor"
        )
        throttled = sum(look.throttled for look in own) / len(own)
        yield f"{node}: {heat}; throttled by the firmware {throttled:.0%} of the time"


def main() -> None:
    # This must come before ONNX Runtime's import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from placerd.demo.workload import prepare_workload

    ways = {"ondemand": under_ondemand, "placerd": through_placerd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=ways)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=210)
    parser.add_argument("--images", type=Path, help="a folder of pictures, for made-up frames")
    parser.add_argument("-c", "--config", type=Path)
    options = parser.parse_args()

    config = load_config(options.config)
    with tempfile.TemporaryDirectory() as folder:
        samples = prepare_workload(Path(folder), options.model, options.images).samples
    frames = itertools.cycle([sample.inputs for sample in samples])
    with ways[options.way](config, options.model, frames) as way:
        results_s, looks = measure(way, options.seconds)
    print(*report(results_s, looks, options.seconds), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except PlacerdError as error:
        sys.exit(str(error))
