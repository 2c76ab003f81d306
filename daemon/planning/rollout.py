"""Puts a plan in force only once every node has said that its stages are ready."""

from collections.abc import Mapping

from msgspec.structs import replace

from placerd.core.observation import NodeView
from placerd.core.plan import Plan, Route, Span
from placerd.core.profile import ModelProfile


class Rollout:
    def __init__(self, *, resplits: int = 0) -> None:
        self.active: Plan | None = None
        self.pending: Plan | None = None
        self.resplits = resplits
        self.cramped: set[str] = set()
        """Nodes that cannot hold both plans' stages. Frames wait while these make room."""

    def propose(self, plan: Plan) -> None:
        self.pending = plan

    def with_promised_room(
        self, nodes: Mapping[str, NodeView], profile: ModelProfile
    ) -> dict[str, NodeView]:
        """Stages that are built, or being built, have had their room, whatever is free now."""
        views = {}
        for node, view in nodes.items():
            running = self.active.spans_on(node) if self.active else ()
            built_bytes = profile.stages_bytes(set(running) & set(view.ready_spans))
            coming_bytes = profile.stages_bytes(self.pending.spans_on(node) if self.pending else ())
            budget_bytes = max(view.memory_budget_bytes, built_bytes, coming_bytes)
            views[node] = replace(view, memory_budget_bytes=budget_bytes)
        return views

    def advance(self, nodes: Mapping[str, NodeView], profile: ModelProfile) -> None:
        plan, self.cramped = self.pending, set()
        if plan is None:
            return
        if unprepared_nodes(plan, nodes):
            self.cramped = {
                node
                for node in plan.nodes & nodes.keys()
                if profile.stages_bytes(self.spans_on(node)) > nodes[node].memory_budget_bytes
            }
            return
        if self.active and _cuts(plan) != _cuts(self.active):
            self.resplits += 1
        self.active, self.pending = plan, None

    @property
    def is_stranded(self) -> bool:
        """The plan in force has no route."""
        return self.active is not None and not self.active.routes

    @property
    def routes(self) -> tuple[Route, ...] | None:
        """For the worker. None lets frames wait for a plan that is on its way; () fails them."""
        if self.active is None or (self.is_stranded and self.pending):
            return None
        return self.active.routes

    @property
    def nodes(self) -> set[str]:
        return {node for plan in self._plans for node in plan.nodes}

    def spans_on(self, node: str) -> tuple[Span, ...]:
        """What a node should keep ready: build first, switch afterwards."""
        plans = self._plans[-1:] if node in self.cramped else self._plans
        return tuple(sorted({span for plan in plans for span in plan.spans_on(node)}))

    @property
    def _plans(self) -> list[Plan]:
        return [plan for plan in (self.active, self.pending) if plan]


def unprepared_nodes(plan: Plan, nodes: Mapping[str, NodeView]) -> set[str]:
    return {
        node
        for node in plan.nodes
        if node not in nodes or not set(plan.spans_on(node)) <= set(nodes[node].ready_spans)
    }


def _cuts(plan: Plan) -> set[str]:
    return {route.label for route in plan.routes}
