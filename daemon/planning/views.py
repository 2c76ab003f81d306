"""Turns heartbeats and the worker's reports into the nodes that a plan may use."""

from collections.abc import Container

from msgspec.structs import replace

from placerd.core.board import BoardState
from placerd.core.observation import NodeView
from placerd.core.plan import Span
from placerd.core.profile import ModelProfile
from placerd.daemon.cluster.cluster import Survey
from placerd.daemon.mqtt.protocol import Grant
from placerd.pipeline.protocol.messages import ModelStatus, Timing, WorkerReport

# For frames in flight and for everything else on the board.
MEMORY_RESERVE_BYTES = 64 << 20


def own_view(board: BoardState, model: ModelStatus, banned: tuple[Span, ...]) -> NodeView:
    return _view(board, model, banned, Grant(), slowness=1.0, stale=False)


def peer_views(
    survey: Survey,
    report: WorkerReport,
    profile: ModelProfile,
    head: str,
    now_s: float,
    *,
    revisions: Container[str],
) -> dict[str, NodeView]:
    """The followers that have one of these revisions, have timed it, and can be reached."""
    reachable = {link.receiver for link in report.links if link.sender == head}
    views = {}
    for name in sorted(reachable & survey.followers.keys()):
        member, following = survey.members[name], survey.followers[name]
        model = next((each for each in following.models if each.revision in revisions), None)
        if model and model.model_id == profile.model_id and model.loaded and model.timing:
            views[name] = _view(
                member.announcement.board,
                model,
                following.banned_spans if model is following.model else (),
                following.grant,
                slowness=_slowness(model.timing, profile),
                stale=member.is_silent(now_s),
            )
    return views


def with_less_memory(view: NodeView, taken_bytes: int) -> NodeView:
    return replace(view, memory_budget_bytes=max(0, view.memory_budget_bytes - taken_bytes))


def _view(
    board: BoardState,
    model: ModelStatus,
    banned: tuple[Span, ...],
    grant: Grant,
    *,
    slowness: float,
    stale: bool,
) -> NodeView:
    free_bytes = board.reading.memory_available_bytes
    if model.allowance_bytes is not None:
        free_bytes = min(free_bytes, model.allowance_bytes)
    spare_bytes = max(0, free_bytes - MEMORY_RESERVE_BYTES - grant.reserved_bytes)
    return NodeView(
        board=board,
        memory_budget_bytes=int(grant.memory_ratio * spare_bytes) + model.session_bytes,
        slowness=slowness / model.speedup if model.speedup > 0 else slowness,
        slots=model.setup.parallel_frames,
        ready_spans=model.ready_spans,
        banned_spans=banned + model.failed_spans,
        stale=stale,
        share=grant.share,
        others_clocks=grant.others_clocks,
    )


def _slowness(timing: Timing, profile: ModelProfile) -> float:
    theirs_ms = timing.time_ms * timing.clock_ratio
    ours_ms = profile.time_ms(*timing.span) * profile.clock_ratio
    return theirs_ms / ours_ms if theirs_ms > 0 and ours_ms > 0 else 1.0
