"""One own model as a tenant of each board: what it claims there, and what it is left."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from placerd.core.board import BoardState
from placerd.core.observation import NodeView, Traffic
from placerd.core.search.claims import ClaimMeter
from placerd.core.search.sharing import Claim, asked_clocks, imposed_clocks, shares, steadied
from placerd.daemon.planning.head import HeadPlanner


class Tenancy:
    def __init__(self, head: str, planner: HeadPlanner) -> None:
        self._planner = planner
        self._meter = ClaimMeter(head)
        self._shares: dict[str, float] = {}

    def add_traffic(self, traffic: Traffic) -> None:
        self._meter.observe(traffic, self._planner.rollout.active)

    def claim(self, node: str, board: BoardState, now_s: float) -> Claim:
        planner = self._planner
        objective = planner.observation.goal.objective if planner.observation else "throughput"
        clocks, active = planner.clock_request(node, now_s), planner.is_working_on(node, now_s)
        return self._meter.claim(node, board, clocks, objective, active=active)

    def narrow(
        self, views: Mapping[str, NodeView], siblings: Sequence["Tenancy"], now_s: float
    ) -> dict[str, NodeView]:
        """From what each board leaves to the head, to what the head's other models leave."""
        narrowed, exact = {}, {}
        for node, view in views.items():
            own, *others = (each.claim(node, view.board, now_s) for each in (self, *siblings))
            demands = dict(enumerate(claim.demand for claim in (own, *others)))
            exact[node] = shares(demands, view.share)[0]
            asked = (view.others_clocks, asked_clocks(others))
            narrowed[node] = replace(
                view, others_clocks=imposed_clocks(own, asked, view.board.spec)
            )
        self._shares = steadied(self._shares, exact)
        return {node: replace(view, share=self._shares[node]) for node, view in narrowed.items()}
