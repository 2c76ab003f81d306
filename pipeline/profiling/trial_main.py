"""The throwaway process of a trial: does one task, says how it went, and exits."""

import contextlib
import os
from pathlib import Path

from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.store_file import StoredFile
from placerd.pipeline.model.store_package import unpack
from placerd.pipeline.profiling.agreement import check
from placerd.pipeline.profiling.race import race
from placerd.pipeline.profiling.trials import EngineTrial, RaceTask, TrialOutcome
from placerd.support.child import connect_to_parent


def _outcome(trial: EngineTrial) -> TrialOutcome:
    with os.fdopen(trial.model_fd, "rb") as file:
        stored = StoredFile(file, trial.model_id, Path(trial.model_path))
    stored.verify()
    graph = ModelGraph(
        unpack(stored), model_id=trial.model_id, name=trial.name, input_shapes=trial.input_shapes
    )
    if isinstance(task := trial.task, RaceTask):
        return TrialOutcome(race=race(graph, task.usual, task.contenders))
    return TrialOutcome(fault=check(graph, task.span, task.setup))


def main() -> None:
    channel = connect_to_parent()
    # If memory runs out, the kernel should end this and not the worker.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    trial = channel.receive(EngineTrial)
    if os.getppid() != trial.parent_pid:  # It died before the kernel was asked to end this too.
        return
    try:
        channel.send(_outcome(trial))
    except (ModelError, OSError, MemoryError) as error:
        channel.send(TrialOutcome(error=str(error) or "memory ran out"))
    # An engine that hangs or crashes while it shuts down has still answered.
    os._exit(0)


if __name__ == "__main__":
    main()
