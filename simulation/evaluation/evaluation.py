"""Paired runs of every policy on the held-out scenarios, spread over the machine's cores."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from placerd.agents.policy import is_user_policy
from placerd.agents.training.runs import is_checkpoint_of
from placerd.core.errors import PlacerdError
from placerd.core.observation import Objective
from placerd.core.tuning import TUNINGS
from placerd.simulation.evaluation.rivals import Entrant, simulate
from placerd.simulation.evaluation.scores import ScoredRun, mean_log_merit
from placerd.simulation.held_out import LOAD_PEAK_RATIO, evaluation_scenarios
from placerd.simulation.held_out_loads import held_out_loads
from placerd.simulation.loads import read_load
from placerd.simulation.models import Workload
from placerd.simulation.tables import read_table
from placerd.simulation.traces import read_traces
from placerd.simulation.world import Scenario

ABLATIONS = {
    "dvfs-only": Entrant(label="dvfs-only", policy="dqn", only="clocks"),
    "split-only": Entrant(label="split-only", policy="dqn", only="split"),
}
POLICIES = (
    "dqn",
    "planner",
    "foresight",
    "local",
    "fixed",
    "deal",
    "random",
    "static",
    "untrained",
    *ABLATIONS,
)

# Where `placerd train` saves.
CHECKPOINT_FOLDER = Path("checkpoints")
# In place of a file, this word asks for the built-in loads.
HELD_OUT_LOADS = Path("held-out")


class EvaluationSettings(Struct, frozen=True, kw_only=True):
    policies: tuple[str, ...]
    objectives: tuple[Objective, ...]
    seeds: int
    duration_s: float
    checkpoints: tuple[Path, ...] = ()
    """With none, the shipped weights."""
    traces: Path | None = None
    table: Path | None = None
    load: Path | None = None
    load_peak_ratio: float | None = None
    """The load's peak over what a cool head does alone."""
    reward: str | None = None


def find_checkpoints(choice: Path, policies: Iterable[str]) -> tuple[Path, ...]:
    """A file, the policies' checkpoints in a folder, or for `last` the newest of each policy."""
    if choice.is_file():
        if not _learners(policies):
            raise PlacerdError(f"none of these policies would load {choice}; add --policy dqn")
        return (choice,)
    wants_last = choice == Path("last")
    folder = CHECKPOINT_FOLDER if wants_last else choice
    found: list[Path] = []
    for learner in _learners(policies):
        own = sorted(path for path in folder.glob("*") if is_checkpoint_of(learner, path))
        found += [max(own, key=lambda path: path.stat().st_mtime)] if own and wants_last else own
    if not found:
        raise PlacerdError(
            f"there is no checkpoint for these policies at {folder}; `placerd train` makes one"
        )
    return tuple(found)


def entrants_for(policies: Sequence[str], checkpoints: Sequence[Path]) -> list[Entrant]:
    """A policy that learns enters once with each checkpoint that is not another's."""
    learners = _learners(policies)
    owners = {
        path: [learner for learner in learners if is_checkpoint_of(learner, path)] or learners
        for path in checkpoints
    }
    entrants = []
    for name in dict.fromkeys(policies):
        entrant = _entrant(name)
        own = [path for path in checkpoints if entrant.policy in owners[path]]
        entrants += [
            replace(entrant, label=f"{name} {path.stem}" if own[1:] else name, checkpoint=path)
            for path in own
        ] or [entrant]
    return entrants


def _entrant(name: str) -> Entrant:
    if name not in POLICIES and not is_user_policy(name):
        raise PlacerdError(
            f"there is no policy {name!r}; choose {', '.join(POLICIES)} or file.py:Class"
        )
    return ABLATIONS.get(name, Entrant(label=name, policy=name))


def _learners(policies: Iterable[str]) -> list[str]:
    names = dict.fromkeys(_entrant(name).policy for name in policies)
    return [name for name in names if name == "dqn" or is_user_policy(name)]


def evaluate_simulated(
    settings: EvaluationSettings, *, jobs: int, on_progress: Callable[[int, int], None]
) -> list[ScoredRun]:
    """Of the planner's tunings, only each objective's best is kept, and `foresight` gets it too.

    `on_progress` is given the runs that are done and their total.
    """
    entrants = entrants_for(settings.policies, settings.checkpoints)
    seers = [entrant for entrant in entrants if entrant.policy == "foresight"]
    others = [entrant for entrant in entrants if entrant.policy not in ("planner", "foresight")]
    planners = [
        Entrant(label="planner", policy="planner", tuning=tuning)
        for tuning in TUNINGS
        if len(others) < len(entrants)
    ]
    rounds = list(_rounds(settings))
    total = len(rounds) * len(seers + others + planners)
    done = itertools.count(1)

    with _workers(jobs) as pool:

        def run(work: Iterable[tuple[Entrant, Scenario, int]]) -> Iterator[ScoredRun]:
            scored = (
                (replace(who, reward=settings.reward), case, seed) for who, case, seed in work
            )
            for trial in pool.map(_trial, scored):
                on_progress(next(done), total)
                yield trial

        trials = list(run((entrant, *each) for each in rounds for entrant in others + planners))
        best = {objective: _best_tuning(trials, objective) for objective in settings.objectives}
        trials += run(
            (replace(seer, tuning=best[scenario.goal.objective]), scenario, seed)
            for scenario, seed in rounds
            for seer in seers
        )
    return [
        trial
        for entrant in entrants
        for trial in trials
        if trial.label == entrant.label
        and (trial.label != "planner" or trial.tuning == best[trial.objective])
    ]


def _rounds(settings: EvaluationSettings) -> Iterator[tuple[Scenario, int]]:
    traces = list(read_traces(settings.traces).values()) if settings.traces else []
    workloads = _table_workloads(settings.table) if settings.table else []
    built_in = settings.load == HELD_OUT_LOADS and not HELD_OUT_LOADS.exists()
    recorded = [read_load(settings.load)] if settings.load and not built_in else []
    for objective, seed in itertools.product(settings.objectives, range(settings.seeds)):
        for scenario in evaluation_scenarios(
            objective,
            seed,
            traces=traces,
            workloads=workloads,
            loads=held_out_loads(seed) if built_in else recorded,
            load_peak_ratio=settings.load_peak_ratio or LOAD_PEAK_RATIO,
            duration_s=settings.duration_s,
        ):
            yield scenario, seed


def _table_workloads(path: Path) -> list[Workload]:
    """A table's times are taken for a Pi 4's, and already hold what a cut costs."""
    tables = read_table(path).values()
    return [Workload(costs=table.profile(), stage_overhead_ratio=0.0) for table in tables]


def _trial(work: tuple[Entrant, Scenario, int]) -> ScoredRun:
    entrant, scenario, seed = work
    run = simulate(entrant, scenario, seed)
    return ScoredRun.of(entrant, run, scenario.goal.objective, scenario.name, seed)


def _best_tuning(trials: Sequence[ScoredRun], objective: Objective) -> str:
    planned = [t for t in trials if t.label == "planner" and t.objective == objective]
    return max(TUNINGS, key=lambda name: mean_log_merit(t for t in planned if t.tuning == name))


@contextmanager
def _workers(jobs: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=_prepare_worker)
    try:
        yield pool
    except BrokenProcessPool as error:
        raise PlacerdError("a policy ended its process, or memory ran out") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    # Ctrl-C is the parent's to handle, and what a policy prints must stay out of the results.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The workers of a pool whose owner was killed would wait for work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
