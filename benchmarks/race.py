"""How long the race of engines and slots takes, what memory it needs, and how steadily it chooses.

python -m benchmarks.race MODEL.onnx... [--races 3]
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

from placerd.pipeline.engines.setups import contenders, usual_setup
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.profiling.race import winner
from placerd.pipeline.profiling.trials import race_apart
from placerd.pipeline.protocol.engine_setup import EngineSettings


def measure(path: Path, races: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = ModelStore(Path(folder), limit_bytes=0)
        graph = store.open(store.add(path))
        usual = usual_setup(EngineSettings(), graph)
        choices: Counter[str] = Counter()
        for _ in range(races):
            started_s = time.monotonic()
            race = race_apart(graph, usual, contenders(EngineSettings(), graph, usual))
            board = "quiet" if race.was_quiet else "busy"
            print(f"{path.stem}: {time.monotonic() - started_s:.1f} s on a {board} board")
            first = race.entries[0]
            for entry in race.entries:
                if entry.agrees:
                    gains = (entry.fps / first.fps, first.lone_ms / entry.lone_ms)
                    print("  {:.2f}× loaded, {:.2f}× lone:".format(*gains), entry.summary)
            choices[winner(race, None).summary] += 1
    print(f"{path.stem} chose {dict(choices)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--races", type=int, default=3)
    arguments = parser.parse_args()
    for path in arguments.models:
        measure(path, arguments.races)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    print(f"The largest race held {peak_mb:.0f} MB at its peak, counting mapped files.")


if __name__ == "__main__":
    main()
