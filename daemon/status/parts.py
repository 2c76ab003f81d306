"""Pieces of the status, from what a node knows."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from placerd.core.board import BoardState
from placerd.core.observation import Link
from placerd.core.plan import Plan
from placerd.core.prediction import Prediction
from placerd.daemon.children.source_handle import SourceHandle
from placerd.daemon.cluster.cluster import Survey
from placerd.daemon.mqtt.protocol import Following
from placerd.daemon.planning.head import HeadPlanner
from placerd.daemon.status.status import (
    DomainStatus,
    GuestStatus,
    PeerStatus,
    PlanStatus,
    SourceStatus,
    Status,
)

RUNNERS_UP = 3


def board_fields(node: str, board: BoardState, followings: Iterable[Following]) -> dict[str, Any]:
    """The fields of `BoardStatus`, which this node's status and its peers' share."""
    reading = board.reading
    guests = tuple(
        GuestStatus(head=each.head, demand_ratio=each.grant.demand, share_ratio=each.grant.share)
        for each in sorted(followings, key=lambda each: -each.grant.demand)
    )
    return {
        "node": node,
        "board": board.spec.model,
        "temperature_c": reading.temperature_c,
        "temperature_limit_c": board.temperature_limit_c,
        "frequency_domains": tuple(_domains(board)),
        "throttled": reading.throttled,
        "fans": reading.fans,
        "guard": board.verdict.reason,
        "shedding": board.verdict.shedding,
        "load_ratio": round(reading.load_ratio, 3),
        "memory_available_bytes": reading.memory_available_bytes,
        "power_w": round(reading.power_w, 2),
        "power_source": reading.power_source,
        "serving": guests[0].head if guests else None,
        "guests": guests,
        "max_power_w": board.caps.max_power_w,
        "max_frequency_mhz": board.caps.max_frequency_khz and board.caps.max_frequency_khz / 1000,
        "capped_by": board.verdict.capped_by,
        "duty_ratio": board.verdict.duty_ratio,
    }


def peer_statuses(
    node: str, survey: Survey, links: tuple[Link, ...], usable: Container[str]
) -> Iterator[PeerStatus]:
    link_to = {link.receiver: link for link in links if link.sender == node}
    for name, announcement in sorted(survey.announcements.items()):
        link = link_to.get(name)
        yield PeerStatus(
            **board_fields(name, announcement.board, announcement.followings),
            usable=name in usable,
            bandwidth_mbps=round(link.bandwidth_bytes_per_s * 8 / 1e6, 3) if link else None,
            round_trip_ms=round(link.round_trip_ms, 2) if link else None,
        )


def plan_fields(node: str, head: HeadPlanner | None) -> dict[str, Any]:
    """The plan in force, the one to come, and the best of those passed over."""
    if head is None or head.observation is None:
        return {"plan": None, "pending_plan": None, "runners_up": ()}

    def describe(plan: Plan | None) -> PlanStatus | None:
        return None if plan is None else _plan_status(node, plan, head.predict(plan))

    chosen = (head.rollout.active, head.rollout.pending)
    others = [candidate for candidate in head.shortlist if candidate.plan not in chosen]
    return {
        "plan": describe(head.rollout.active),
        "pending_plan": describe(head.rollout.pending),
        "runners_up": tuple(
            _plan_status(node, other.plan, other.prediction) for other in others[:RUNNERS_UP]
        ),
    }


def source_status(handle: SourceHandle) -> SourceStatus:
    problems = handle.problems
    return SourceStatus(
        up=handle.up,
        frames=dict(handle.frame_counts),
        model=handle.source.model,
        stopped=handle.stopped,
        motion=handle.scene.motion,
        counts=handle.scene.counts,
        error=problems[0].message if problems else None,
    )


def one_line(status: Status) -> str:
    """For `systemctl status`."""
    parts: list[str] = ["paused" if status.paused else status.role]
    if status.guests:
        parts.append(f"serving {' and '.join(sorted(guest.head for guest in status.guests))}")
    for name, model in status.models.items():
        if model.blocks is None:
            parts.append(f"{'cannot load' if model.error else 'loading'} {model.name}")
        elif model.plan and len(status.models) > 1:
            parts.append(f"{name} {model.frames.fps:.1f} frames/s")
        elif model.plan:
            parts += [
                f"{model.frames.fps:.1f} frames/s",
                f"split {model.plan.split} of {model.blocks}",
            ]
    if status.temperature_c is not None:
        parts.append(f"{status.temperature_c:.0f} °C")
    if status.problems:
        parts.append(f"problems: {' '.join(sorted({p.code for p in status.problems}))}")
    return ", ".join(parts)


def _domains(board: BoardState) -> Iterator[DomainStatus]:
    for domain in board.spec.domains:
        actual_khz = board.reading.actual_khz.get(domain.name)
        limit_khz = board.reading.limit_khz.get(domain.name)
        yield DomainStatus(
            name=domain.name,
            actual_mhz=actual_khz and actual_khz / 1000,
            limit_mhz=limit_khz and limit_khz / 1000,
            min_mhz=domain.frequencies_khz[0] / 1000,
            max_mhz=domain.frequencies_khz[-1] / 1000,
        )


def _plan_status(node: str, plan: Plan, predicted: Prediction | None) -> PlanStatus:
    return PlanStatus(
        split=plan.split(node),
        routes=plan.routes,
        clocks_mhz={
            name: {domain: level_khz / 1000 for domain, level_khz in clocks.items()}
            for name, clocks in plan.clocks.items()
        },
        predicted=predicted,
    )
