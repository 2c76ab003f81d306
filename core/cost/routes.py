"""Many routes as arrays, so that the cost model can price them all at once."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from placerd.core.cost.calibration import CODECS
from placerd.core.observation import Observation
from placerd.core.plan import CODECS_BY_PRECISION, Codec, Route, Span, Stage
from placerd.core.profile import ModelProfile

Stages = tuple[Stage, ...]
Flags = NDArray[np.bool_]
Numbers = NDArray[np.intp]

MAX_CUTS = 40


class RouteSet:
    """One row for each stage of each route. A result's way home is a last, empty stage."""

    def __init__(self, routes: Iterable[Stages], nodes: Sequence[str], block_count: int) -> None:
        self.routes = list(dict.fromkeys(routes))
        self.index = {stages: number for number, stages in enumerate(self.routes)}
        self.codecs = {stage.codec for stages in self.routes for stage in stages}
        numbers = {name: number for number, name in enumerate(nodes)}
        self._sessions: dict[tuple[str, Span], int] = {}
        rows = []
        for route, stages in enumerate(self.routes):
            sender = 0
            for stage in stages:
                node, codec = numbers[stage.node], CODECS.index(stage.codec)
                key = (stage.node, stage.span)
                session = self._sessions.setdefault(key, len(self._sessions) + 1)
                rows.append((route, sender, node, stage.start, stage.end, codec, session))
                sender = node
            if sender:
                rows.append((route, sender, 0, block_count, block_count, 0, 0))
        table = np.array(rows, dtype=np.intp).reshape(-1, 7)
        self.route, _, self.node, self.start, self.end, _, self._session = table.T.copy()
        hops = table[table[:, 1] != table[:, 2]].T.copy()
        self.hop_route, self.sender, self.receiver, self.split, _, self.codec, _ = hops
        self.interface = np.where(self.receiver == 0, 0, self.sender)
        """Whose network interface a hop occupies: the sender's, but the head's for a result."""

    def __len__(self) -> int:
        return len(self.routes)

    def count_stages(self, sessions: Iterable[tuple[str, Span]]) -> NDArray[np.float64]:
        """For each route, how many of its stages are among `sessions`."""
        chosen = np.zeros(len(self._sessions) + 1)
        chosen[[self._sessions[key] for key in sessions if key in self._sessions]] = 1
        return self.total(chosen[self._session])

    def total(self, by_stage: NDArray[np.float64] | Flags) -> NDArray[np.float64]:
        return np.bincount(self.route, by_stage, len(self.routes)).astype(np.float64, copy=False)


def short_routes(observation: Observation, cuts: Sequence[int]) -> Iterable[Stages]:
    """The model at home, and each way of sharing it with one peer."""
    head, block_count = observation.head, observation.profile.block_count
    yield Route.whole(head, block_count).stages
    peers = [node for node in observation.nodes if node != head]
    for peer, split in itertools.product(peers, cuts[:-1]):
        for codec in usable_codecs(observation, split):
            yield Route.cut(head, peer, split, block_count, codec).stages


def usable_codecs(observation: Observation, split: int) -> list[Codec]:
    allowed = CODECS_BY_PRECISION[observation.goal.transfer_precision]
    return [codec for codec in allowed if codec in observation.profile.transfers[split]]


def worthwhile_cuts(profile: ModelProfile, pinned: int | None = None) -> list[int]:
    """Every split, or in a long model the cheapest to send in each stretch of time and memory."""
    block_count = profile.block_count
    cuts = set(range(block_count + 1))
    if block_count > MAX_CUTS:
        time_ms = np.cumsum([block.time_ms for block in profile.blocks]) + 1e-9
        memory = np.cumsum([block.memory_bytes for block in profile.blocks]) + 1e-9
        progress = 0.7 * time_ms / time_ms[-1] + 0.3 * memory / memory[-1]
        stretches = itertools.groupby(
            range(1, block_count), key=lambda split: int(progress[split - 1] * MAX_CUTS)
        )
        cuts = {0, block_count} | {
            min(splits, key=lambda split: profile.transfers[split]["raw"].wire_bytes)
            for _, splits in stretches
        }
    if pinned is not None and 0 <= pinned <= block_count:
        cuts.add(pinned)
    return sorted(cuts)
