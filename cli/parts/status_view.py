"""Draws a node's status: the cluster, the plan, and why that plan."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from placerd.core.names import DEFAULT_NAME
from placerd.core.plan import Route
from placerd.core.prediction import Bottleneck
from placerd.daemon.status.status import BoardStatus, ModelState, PeerStatus, PlanStatus, Status
from placerd.support.logs import printable

_UNKNOWN = "-"

_HELD_BACK_BY: dict[Bottleneck, str] = {
    "compute": "Held back by compute: the slowest stage sets the pace.",
    "link": "Held back by the link: tensors take longer to send than to compute.",
    "heat": "Held back by heat: a higher clock would pass a temperature limit or a cap.",
    "memory": "Held back by memory: a better placement does not fit.",
    "demand": "Nothing holds it back: it delivers all that is asked for.",
}
_GUARD_NOTES = {"heat": "guard: too hot", "no_temperature": "guard: no temperature"}


def render(status: Status) -> RenderableType:
    plans = list(_why(status))
    if _has_named_models(status):
        plans = [p for name, model in status.models.items() for p in _why(model, f"{name}: ")]
    return Group(*_summary(status), _nodes(status), *plans, *_problems(status))


def render_all(states: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    """One line for each node, from the states on the broker."""
    if not states:
        return _text("No node of this cluster has been on the broker.")
    table = _table("node", "version", "role", "°C", "frames/s", "state")
    for node, state in states.items():
        table.add_row(_text(node, "bold"), *_node_cells(state))
    return table


def _node_cells(state: Mapping[str, Any]) -> Iterable[Text]:
    version = _text(str(state.get("software", _UNKNOWN)))
    unknown = [_text(_UNKNOWN)] * 3
    if not state["online"]:
        return version, *unknown, _text("offline", "red")
    try:
        status = msgspec.convert(state, Status)
    except msgspec.ValidationError:
        return version, *unknown, _text("its state cannot be read", "yellow")
    fps = sum(each.frames.fps for each in status.models.values() or [status])
    codes = " ".join(sorted({problem.code for problem in status.problems}))
    verdict = "not ready" if status.ready is False else "paused" if status.paused else "running"
    return (
        version,
        _text(status.role),
        _text(_figure(status.temperature_c, "{:.0f}")),
        _text(_figure(fps if status.model else None, "{:.1f}")),
        _text(f"{verdict}: {codes}", "yellow") if codes else _text(verdict),
    )


def _has_named_models(status: Status) -> bool:
    return bool(status.models.keys() - {DEFAULT_NAME})


def _text(words: str, style: str = "") -> Text:
    """Names come from other nodes, so they are never markup or control codes."""
    return Text(printable(words), style=style)


def _lines(lines: Iterable[str], style: str = "") -> Text:
    return Text("\n".join(map(printable, lines)) or _UNKNOWN, style=style)


def _figure(value: float | None, pattern: str) -> str:
    return _UNKNOWN if value is None else pattern.format(value)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _summary(status: Status) -> Iterator[Text]:
    broker = {None: "no broker", True: "broker connected", False: "broker unreachable"}
    yield _text(
        f"{status.node}: {status.role} in cluster {status.cluster}, "
        f"{broker[status.broker_connected]}",
        "bold",
    )
    if status.paused:
        yield _text("Paused: clocks as found, plan frozen, guard still on.", "yellow")
    if status.dry_run:
        yield _text("Dry run: no clock is changed.", "yellow")
    if status.overrides:
        yield _text(f"Overrides: {msgspec.json.encode(status.overrides).decode()}", "yellow")
    if status.persisted:
        kept = msgspec.json.encode(status.persisted).decode()
        yield _text(f"Kept after a restart: {kept}", "yellow")
    if _has_named_models(status):
        for name, state in status.models.items():
            yield from _model(name, state)
        yield from _sources(status)
    elif model := status.model:
        size = f"{model.blocks} blocks" if model.blocks else "not profiled yet"
        yield _text(f"{model.name} ({size}), policy {status.policy}, objective {status.objective}")
        yield from _frames(status)
        yield from _sources(status)
    elif status.frames.computed_here:
        yield _text(f"{status.frames.computed_here} frames computed here.")
    yield from _engines(status)


def _engines(status: Status) -> Iterator[Text]:
    for name, engine in status.engines.items():
        racing = "; racing for a faster setup" if engine.is_racing else ""
        yield _text(f"Model {name} runs on {engine.summary}{racing}")
        for entry in engine.race:
            speed = f"{entry.fps:.1f} frames/s, {entry.lone_ms:.1f} ms alone"
            outcome = "; ".join(filter(None, (speed if entry.agrees else None, entry.note)))
            yield _text(f"  raced {entry.summary}: {outcome}", "dim")
        yield from (_text(f"  {note}", "yellow") for note in engine.notes)


def _model(name: str, model: ModelState) -> Iterator[Text]:
    if model.blocks is None:
        stage, style = ("cannot be loaded", "red") if model.error else ("is being loaded", "")
        yield _text(f"Model {name}: {model.name} {stage}", style)
        return
    swapping = "; its files are being checked for a swap" if model.swapping else ""
    yield _text(
        f"Model {name}: {model.name} ({model.blocks} blocks), policy {model.policy}, "
        f"objective {model.objective}{swapping}"
    )
    yield from (Text("  ") + line for line in _frames(model))


def _frames(status: Status | ModelState) -> Iterator[Text]:
    frames = status.frames
    yield _text(
        f"{frames.fps:.1f} frames/s, {_figure(frames.latency_ms, '{:.0f}')} ms each; "
        f"{frames.delivered} delivered, {frames.failed} failed, {frames.dropped} dropped, "
        f"{frames.rerun} rerun"
    )
    if frames.arrival_latency_ms and frames.latency_p95_ms:
        yield _text(
            f"From arrival: {frames.arrival_latency_ms:.0f} ms each, 95% within "
            f"{frames.latency_p95_ms:.0f} ms; backlog {frames.backlog}"
        )
    if status.max_fps:
        yield _text(f"Capped at {status.max_fps:g} frames/s by max_fps", "yellow")
    limits = ((status.target_fps, "{:g} frames/s"), (status.max_latency_ms, "at most {:g} ms"))
    if targets := [pattern.format(value) for value, pattern in limits if value]:
        verdicts = {None: ("not measured yet", ""), True: ("met", "green")}
        verdict, style = verdicts.get(status.target_met, ("missed", "red"))
        yield _text(f"Target ({', '.join(targets)}): {verdict}", style)


def _sources(status: Status) -> Iterator[Text]:
    for name, source in status.sources.items():
        if source.up:
            verdict, style = "up", ""
        elif source.stopped or not source.error:
            verdict, style = "stopped" if source.stopped else "starting", "yellow"
        else:
            verdict, style = "down", "red"
        frames = ", ".join(f"{n} {outcome}" for outcome, n in source.frames.items() if n)
        seen = [f"{count} {label}" for label, count in source.counts.items()]
        seen += ["motion"] if source.motion else []
        model = f" ({source.model})" if len(status.models) > 1 else ""
        view = f"; sees {', '.join(seen)}" if seen and source.up else ""
        yield _text(f"Source {name}{model} is {verdict}: {frames or 'no frames'}{view}", style)


def _nodes(status: Status) -> Table:
    table = _table("node", "°C/limit", "MHz/limit", "load", "power", "link", "")
    for board in (status, *status.peers):
        hot = (board.temperature_c or 0) > board.temperature_limit_c
        temperature = f"{_figure(board.temperature_c, '{:.1f}')}/{board.temperature_limit_c:g}"
        about = "~" if board.power_source == "estimated" else ""
        table.add_row(
            _text(board.node, "bold"),
            _text(temperature, "red" if hot else ""),
            _lines(_clocks(board)),
            f"{board.load_ratio:.0%}",
            f"{about}{board.power_w:.1f} W",
            _lines(_link(board)),
            Text("\n").join(_notes(board)),
        )
    return table


def _clocks(board: BoardStatus) -> Iterable[str]:
    """One line for each different pair, since a PC has a domain for every thread."""
    return dict.fromkeys(
        f"{_figure(domain.actual_mhz, '{:.0f}')}/{_figure(domain.limit_mhz, '{:.0f}')}"
        for domain in board.frequency_domains
    )


def _link(board: BoardStatus) -> Iterator[str]:
    if isinstance(board, PeerStatus) and board.bandwidth_mbps is not None:
        yield f"{board.bandwidth_mbps:.1f} Mbit/s"
        yield _figure(board.round_trip_ms, "{:.1f} ms")


def _guests(board: BoardStatus) -> Iterator[Text]:
    for guest in board.guests:
        wants = f"wants {guest.demand_ratio:.0%}, may have {guest.share_ratio:.0%}"
        yield _text(f"serves {guest.head}: {wants}")
    if board.serving and not board.guests:  # A daemon of 0.1.0 names only the head.
        yield _text(f"serves {board.serving}")


def _notes(board: BoardStatus) -> Iterator[Text]:
    yield from _guests(board)
    if board.guard:
        yield _text(_GUARD_NOTES[board.guard], "yellow")
    if "power" in board.capped_by:
        resting = f", works {board.duty_ratio:.0%} of the time" if board.duty_ratio < 1 else ""
        yield _text(f"power cap {board.max_power_w:g} W{resting}", "yellow")
    if "frequency" in board.capped_by:
        yield _text(f"clock cap {board.max_frequency_mhz:g} MHz", "yellow")
    if board.shedding:
        yield _text("takes no work", "red")
    for fan in board.fans:
        if fan.stopped:
            yield _text("fan stopped", "red")
        elif fan.rpm:
            yield _text(f"fan {fan.rpm} rpm")
    for reason in board.throttled:
        yield _text(f"firmware: {reason.replace('_', ' ')}", "red")


def _why(status: Status | ModelState, title: str = "") -> Iterator[RenderableType]:
    if not status.plan:
        return
    if not status.plan.routes:
        yield _text(f"{title}No node can run the model now.", "bold red")
        return
    predicted = status.plan.predicted
    if heading := title + (_HELD_BACK_BY[predicted.bottleneck] if predicted else ""):
        yield _text(heading, "bold")
    table = _table("plan", "routes", "MHz", "fps", "ms", "W", "°C", "held by")
    table.add_row("now", *_plan_cells(status.plan), style="bold")
    if status.pending_plan:
        table.add_row("next", *_plan_cells(status.pending_plan))
    for rank, plan in enumerate(_distinct(status.plan, status.runners_up), start=2):
        table.add_row(f"#{rank}", *_plan_cells(plan))
    yield table
    yield _text("These are predictions: W of all nodes, °C of the hottest.", "dim")


def _distinct(current: PlanStatus, runners_up: Iterable[PlanStatus]) -> Iterator[PlanStatus]:
    """Plans whose shares differ by under a percent would look like the same row twice."""
    seen = {_description(current)}
    for plan in runners_up:
        if _description(plan) not in seen:
            seen.add(_description(plan))
            yield plan


def _description(plan: PlanStatus) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The lines for its routes, and for its clocks."""
    return tuple(map(_route, plan.routes)), tuple(
        f"{node} {'+'.join(dict.fromkeys(f'{mhz:.0f}' for mhz in clocks.values()))}"
        for node, clocks in plan.clocks_mhz.items()
        if clocks
    )


def _plan_cells(plan: PlanStatus) -> Iterator[RenderableType]:
    yield from map(_lines, _description(plan))
    if predicted := plan.predicted:
        yield from (f"{predicted.fps:.1f}", f"{predicted.latency_ms:.0f}")
        yield f"{predicted.power_w:.1f}"
        yield _figure(max(predicted.temperature_c.values(), default=None), "{:.0f}")
        yield predicted.bottleneck


def _route(route: Route) -> str:
    share = f"{route.share:.0%} " if route.share < 1 else ""
    codecs = dict.fromkeys(stage.codec for stage in route.stages if stage.codec != "raw")
    return " ".join((share + route.label, *codecs))


def _problems(status: Status) -> Iterator[Text]:
    for problem in status.problems:
        yield _text(f"! {problem}", "yellow")
