"""Training runs as files: a checkpoint and a log for each point of a grid of settings."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from placerd.agents.training.progress import EpisodeRecord
from placerd.agents.training.settings import TrainingSettings
from placerd.agents.training.trainee import Trainee
from placerd.core.errors import PlacerdError

# In the simulator an episode takes under a second, and an SD card should not be written that often.
SAVE_EVERY_STEPS = 10_000


@dataclass(frozen=True)
class TrainingRun:
    settings: TrainingSettings
    checkpoint: Path

    @property
    def log(self) -> Path:
        return self.checkpoint.with_suffix(".jsonl")

    def logged_episodes(self) -> int:
        return self.log.read_bytes().count(b"\n") if self.log.exists() else 0

    def keep_previous(self) -> None:
        """Starting afresh must not destroy what an earlier run took hours to learn."""
        for path in (self.checkpoint, self.log):
            if path.exists():
                path.replace(path.with_name(f"{path.name}.previous"))

    def record(
        self, trainee: Trainee, episodes: Iterator[EpisodeRecord], *, save_each: bool
    ) -> Generator[EpisodeRecord, None, None]:
        """Log each episode, and save now and then, at the end, and when interrupted."""
        saved_steps = steps = 0
        self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.log.open("ab", buffering=0) as log:
                for episode in episodes:
                    steps = episode.steps
                    if save_each or steps - saved_steps >= SAVE_EVERY_STEPS:
                        trainee.save(self.checkpoint)
                        saved_steps = steps
                    log.write(msgspec.json.encode(episode) + b"\n")
                    yield episode
        finally:
            if steps > saved_steps:
                trainee.save(self.checkpoint)


def plan_runs(policy: str, grid: Mapping[str, Sequence[str]], folder: Path) -> list[TrainingRun]:
    """One for each combination of values, named after the settings that differ between them."""
    name, suffix = _file_name(policy)
    runs = []
    for values in itertools.product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        label = "".join(f"-{key}={chosen[key]}" for key in grid if len(grid[key]) > 1)
        runs.append(TrainingRun(_settings(chosen), folder / f"{name}{label}{suffix}"))
    return runs


def is_checkpoint_of(policy: str, path: Path) -> bool:
    """Judged by the name alone. The DQN's may have been renamed, but keep their suffix."""
    name, suffix = _file_name(policy)
    return path.suffix == suffix and (policy == "dqn" or path.stem.partition("-")[0] == name)


def _file_name(policy: str) -> tuple[str, str]:
    return policy.rpartition(":")[2], ".safetensors" if policy == "dqn" else ".checkpoint"


def _settings(chosen: Mapping[str, str]) -> TrainingSettings:
    names = TrainingSettings.__struct_fields__
    for name, value in chosen.items():
        if name not in names:
            raise PlacerdError(f"there is no setting {name!r}; choose from {', '.join(names)}")
        try:
            msgspec.convert({name: value}, TrainingSettings, strict=False)
        except msgspec.ValidationError as error:
            cause = str(error).partition(" - at")[0]
            raise PlacerdError(f"{name} cannot be {value!r}. {cause}") from error
    return msgspec.convert(chosen, TrainingSettings, strict=False)
