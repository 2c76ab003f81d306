"""The work behind `placerd train`: where a run takes place, and how it is shown."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from placerd.agents.checkpoint import SHIPPED_WEIGHTS
from placerd.agents.training.progress import EpisodeRecord, TrainingSummary, summarise
from placerd.agents.training.runs import TrainingRun
from placerd.agents.training.settings import TrainingSettings
from placerd.agents.training.trainee import Trainee, make_trainee
from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardFunction
from placerd.daemon.config.file import load_config
from placerd.daemon.live_training import train_live
from placerd.simulation.training import train

# Each simulated episode is another scenario, so it takes many to show a trend.
EPISODES_PER_LINE = 50


class InSimulator:
    live = False

    def __init__(self, own_reward: RewardFunction | None = None) -> None:
        self.own_reward = own_reward

    def episode_count(self, run: TrainingRun) -> int:
        return -(-run.settings.steps // run.settings.episode_steps)

    def episodes(self, trainee: Trainee, run: TrainingRun) -> Iterator[EpisodeRecord]:
        earlier = run.logged_episodes()
        return train(trainee, run.settings, earlier_episodes=earlier, own_reward=self.own_reward)


class OnBoard:
    live = True

    def __init__(
        self,
        config_path: Path | None,
        period_s: float | None,
        command: Sequence[str],
        runs: int,
        own_reward: RewardFunction | None = None,
    ) -> None:
        self.own_reward = own_reward
        config = load_config(config_path)
        control = replace(config.control, period_s=period_s or config.control.period_s)
        self._config = replace(config, control=control)
        self._command = command
        self._runs = runs

    def episode_count(self, run: TrainingRun) -> int:
        return self._runs

    def episodes(self, trainee: Trainee, run: TrainingRun) -> Iterator[EpisodeRecord]:
        return train_live(
            trainee, self._config, self._command, runs=self._runs, own_reward=self.own_reward
        )


class TrainingResult(Struct, frozen=True, kw_only=True):
    checkpoint: Path
    log: Path
    settings: TrainingSettings
    latest: TrainingSummary

    def __str__(self) -> str:
        return f"Saved {self.checkpoint}, and the log in {self.log}."


def carry_out(
    run: TrainingRun, policy: str, place: InSimulator | OnBoard, start: Path | None, *, resume: bool
) -> TrainingResult:
    if place.live and start is None:
        # A board's time is too dear to start from nothing.
        resume = resume or run.checkpoint.exists()
        start = SHIPPED_WEIGHTS if policy == "dqn" else None
    trainee = make_trainee(
        policy, run.settings, run.checkpoint if resume else start, own_reward=bool(place.own_reward)
    )
    if not resume:
        run.keep_previous()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    episodes = run.record(trainee, place.episodes(trainee, run), save_each=place.live)
    try:
        with contextlib.closing(episodes):
            latest = _show(episodes, run.checkpoint.stem, place.episode_count(run), live=place.live)
    except KeyboardInterrupt:
        kept = f"; --resume goes on from {run.checkpoint}" if run.checkpoint.exists() else ""
        raise PlacerdError(f"interrupted{kept}") from None
    return TrainingResult(
        checkpoint=run.checkpoint, log=run.log, settings=run.settings, latest=latest
    )


def _show(
    episodes: Iterator[EpisodeRecord], name: str, count: int, *, live: bool
) -> TrainingSummary:
    """Print a line now and then, under a bar on a terminal. Returns the last line's figures."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    # A bar would garble a benchmark's own output, and redrawing it would disturb the timings.
    hidden = live or not console.is_terminal
    recent: list[EpisodeRecord] = []
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=hidden) as progress:
        task = progress.add_task(name, total=count)
        for number, episode in enumerate(episodes, start=1):
            progress.advance(task)
            recent.append(episode)
            if live or number % EPISODES_PER_LINE == 0 or number == count:
                summary, recent = summarise(recent), []
                console.print(f"{name} {number}/{count}: {summary}")
    return summary
