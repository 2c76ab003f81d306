"""Routes over several peers, found by dynamic programming over nodes and cuts.

Trying every order of the peers would be exponential. Each search keeps them in one order, which
takes nodes² × cuts × codecs + nodes × cuts² steps, and the caller tries a few orders.
"""

from collections.abc import Sequence

import numpy as np

from placerd.core.cost.calibration import CODECS
from placerd.core.cost.cost import CostModel
from placerd.core.cost.estimators import Floats
from placerd.core.cost.routes import Flags, Stages, usable_codecs
from placerd.core.plan import Stage


class ChainFinder:
    def __init__(self, model: CostModel, cuts: Sequence[int], split: int | None) -> None:
        observation = model.observation
        self._model = model
        self._cuts = list(cuts)
        self._columns = np.arange(len(cuts))
        elapsed_s = model.elapsed_s[:, cuts]
        self._stage_s = elapsed_s[:, None, :] - elapsed_s[:, :, None]
        """By node, start and end."""
        self._barred = np.where(self._possible_stages(), 0.0, np.inf)
        self._barred_opening = self._barred[0, 0].copy()
        self._barred_opening[0] = 0.0
        self._barred_opening[np.array(cuts) < observation.least_split] = np.inf
        if split is not None:
            self._barred_opening[np.array(cuts) != split] = np.inf
        usable = [usable_codecs(observation, cut) for cut in cuts]
        self._codecs = [codec for codec in CODECS if any(codec in each for each in usable)]
        self._barred_codecs = np.array(
            [[0.0 if codec in each else np.inf for each in usable] for codec in self._codecs]
        )
        hops = np.ix_(cuts, [CODECS.index(codec) for codec in self._codecs])
        self._encode_s, self._decode_s = model.encode_s[hops].T, model.decode_s[hops].T
        self._wire_bytes = model.wire_bytes[hops].T

    def cheapest(
        self, weights: Floats, order: Sequence[int], *, slowest_part: bool
    ) -> list[Stages]:
        """For each peer in `order`, the cheapest route that ends there, if there is one.

        `weights` prices a `Load`. With `slowest_part`, a route costs as much as its dearest stage
        or hop, which finds the fastest lone route; otherwise the costs add up.
        """
        combine = np.maximum if slowest_part else np.add
        hop_costs, hop_codecs = self._hops(weights, combine)
        stage_costs = self._stage_s * weights[: len(self._stage_s), None, None] + self._barred
        # By node and cut: the cost of having run all before that cut, the last of it on that node.
        reached = np.full(self._stage_s.shape[:2], np.inf)
        reached[0] = self._stage_s[0, 0] * weights[0] + self._barred_opening
        trail = {}
        for node in order:
            arrivals = combine(reached, hop_costs[:, node])
            totals = combine(arrivals.min(axis=0)[:, None], stage_costs[node])
            starts = totals.argmin(axis=0)
            reached[node] = totals[starts, self._columns]
            trail[node] = (starts.tolist(), arrivals.argmin(axis=0).tolist())
        return [
            self._trace(node, trail, hop_codecs) for node in order if reached[node, -1] < np.inf
        ]

    def _hops(self, weights: Floats, combine: np.ufunc) -> tuple[Floats, Floats]:
        """By sender, receiver and cut, the best codec's cost; and by codec too, every cost."""
        model, count = self._model, len(self._model.names)
        codec_weights = (weights[:count] * model.codec_slowness)[:, None, None]
        coding = (codec_weights * self._encode_s)[:, None] + codec_weights * self._decode_s
        sending = (weights[count:-1, None] * model.byte_s)[..., None, None] * self._wire_bytes
        costs = combine(coding + self._barred_codecs, sending)
        return costs.min(axis=2) + weights[-1] * model.flight_s[..., None], costs

    def _trace(
        self, node: int, trail: dict[int, tuple[list[int], list[int]]], hop_codecs: Floats
    ) -> Stages:
        names, cuts = self._model.names, self._cuts
        stages, end = [], len(cuts) - 1
        while node:
            starts, senders = trail[node]
            start = starts[end]
            codec = self._codecs[hop_codecs[senders[start], node, :, start].argmin()]
            stages.append(Stage(names[node], cuts[start], cuts[end], codec))
            node, end = senders[start], start
        if end:
            stages.append(Stage(names[0], 0, cuts[end]))
        return tuple(reversed(stages))

    def _possible_stages(self) -> Flags:
        observation = self._model.observation
        sizes = np.cumsum([0, *(block.memory_bytes for block in observation.profile.blocks)])
        needed = sizes[self._cuts][None, :] - sizes[self._cuts][:, None]
        forward = self._columns[None, :] > self._columns[:, None]
        possible = np.zeros(self._stage_s.shape, dtype=bool)
        for node, name in enumerate(self._model.names):
            view = observation.nodes[name]
            if not view.board.verdict.shedding:
                possible[node] = forward & (needed <= view.memory_budget_bytes)
            for start, end in view.banned_spans:
                if start in self._cuts and end in self._cuts:
                    possible[node, self._cuts.index(start), self._cuts.index(end)] = False
        return possible
