"""The record that training keeps of each episode."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from placerd.core.plan import Plan
from placerd.core.planner import Planner


class EpisodeRecord(Struct, frozen=True, kw_only=True):
    """One line of the training log."""

    version: int = 1
    steps: int
    """Since this training began."""
    objective: str
    reward: float
    """The mean per period."""
    loss: float | None
    action_shares: dict[str, float]
    """By the search that proposed each chosen plan; `own` for one that was not shortlisted."""
    duration_s: float | None = None
    energy_j: float | None = None
    """Of a benchmark's run on a real board, like `duration_s`."""


class TrainingSummary(Struct, frozen=True, kw_only=True):
    """The means of some episodes."""

    steps: int
    reward: float
    loss: float | None
    action_shares: dict[str, float]
    duration_s: float | None
    energy_j: float | None

    def __str__(self) -> str:
        parts = [f"{self.steps} steps", f"reward {self.reward:.3f}"]
        if self.loss is not None:
            parts.append(f"loss {self.loss:.4f}")
        if self.duration_s is not None:
            parts.append(f"{self.duration_s:.2f} s and {self.energy_j:.1f} J a run")
        commonest = list(self.action_shares.items())[:3]
        return ", ".join(parts + [f"{origin} {share:.0%}" for origin, share in commonest])


def summarise(episodes: Sequence[EpisodeRecord]) -> TrainingSummary:
    shares: defaultdict[str, float] = defaultdict(float)
    for episode in episodes:
        for origin, share in episode.action_shares.items():
            shares[origin] += share / len(episodes)
    return TrainingSummary(
        steps=episodes[-1].steps,
        reward=statistics.fmean(episode.reward for episode in episodes),
        loss=_mean([episode.loss for episode in episodes]),
        action_shares=dict(sorted(shares.items(), key=lambda pair: -pair[1])),
        duration_s=_mean([episode.duration_s for episode in episodes]),
        energy_j=_mean([episode.energy_j for episode in episodes]),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


class EpisodeTally:
    def __init__(self) -> None:
        self._origins: Counter[str] = Counter()
        self._reward = 0.0

    @property
    def steps(self) -> int:
        return self._origins.total()

    def add(self, plan: Plan, planner: Planner, reward: float) -> None:
        origins = (candidate.origin for candidate in planner.shortlist() if candidate.plan == plan)
        self._origins[next(origins, "own")] += 1
        self._reward += reward

    def record(self, *, steps: int, objective: str, loss: float | None) -> EpisodeRecord:
        return EpisodeRecord(
            steps=steps,
            objective=objective,
            reward=self._reward / max(self.steps, 1),
            loss=loss,
            action_shares={name: count / self.steps for name, count in self._origins.most_common()},
        )
