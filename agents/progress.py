"""The record that training keeps of each episode."""

from collections import Counter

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
