"""Shows the story: on a terminal, every reading on one time axis; elsewhere, plain lines."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from placerd.core.plan import Route
from placerd.demo.chart import Strip, into_columns
from placerd.demo.record import HEAD, NODES, PEER, Moment, Record, SecondCamera
from placerd.demo.rig.virtual_board import LEVELS_KHZ
from placerd.demo.story import BURST_RATIO, CHAPTERS
from placerd.support.logs import printable

LABEL_WIDTH, VALUE_WIDTH = 14, 11
MARGIN = LABEL_WIDTH + VALUE_WIDTH + 2
NARROWEST_CHART = 15
FULL_HEIGHT = 25
ROUTE_LINES = 3
NODE_STYLES = {HEAD: "cyan", PEER: "magenta"}
WARM_BELOW_LIMIT_C = 8
PLAIN_LINES = 30

Show = Callable[[Record], None]


class LiveView:
    """A rich renderable that fits itself to the terminal."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._now = record.moments[-1]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        chart_width = options.max_width - MARGIN
        yield self._title(options.max_width)
        yield Text(self._record.story.disclaimer, "dim")
        tall = console.height >= FULL_HEIGHT
        lines = [
            *([Text()] if tall else []),
            *self._charts(chart_width, tall=tall),
            Text(),
            Text(self._now.chapter.caption, "bold yellow"),
            *self._plan(chart_width),
            self._counts(),
        ]
        for line in lines:
            line.truncate(options.max_width, overflow="ellipsis")
            yield line

    def _title(self, width: int) -> Text:
        goal = f"as fast as it goes under {self._now.status.temperature_limit_c:.0f} °C"
        model = printable(self._record.model_name)
        title = Text.assemble(("placerd demo", "bold"), f"  {model}, {goal}")
        clock = f" {self._now.elapsed_s:.0f} s of {self._record.story.length_s:.0f}"
        title.truncate(max(0, width - len(clock)), overflow="ellipsis", pad=True)
        return title.append(clock, "dim")

    def _charts(self, width: int, *, tall: bool) -> Iterator[Text]:
        columns = into_columns(self._record, width) if width >= NARROWEST_CHART else []
        if columns:
            yield self._timeline(width)
        for strip in self._strips():
            *upper, lowest = strip.draw(columns, strip.height if tall and columns else 1)
            for line in upper:
                yield Text(" " * MARGIN) + line
            label = Text(strip.label.ljust(LABEL_WIDTH))
            for node, style in NODE_STYLES.items():
                label.highlight_regex(f"^{node}", style)
            value = strip.text(self._now).rjust(VALUE_WIDTH)
            yield Text.assemble(label, (value, "bold"), "  ", lowest)

    def _timeline(self, width: int) -> Text:
        line = Text(" " * MARGIN)
        edges = [int(chapter.starts_at * width) for chapter in CHAPTERS] + [width]
        for chapter, start, end in zip(CHAPTERS, edges, edges[1:], strict=False):
            style = "bold yellow" if chapter == self._now.chapter else "dim"
            line.append(f"╷{chapter.title}"[: end - start].ljust(end - start), style)
        return line

    def _strips(self) -> Iterator[Strip]:
        record = self._record
        yield Strip(
            label="frames/s",
            value=lambda m: m.fps,
            text=lambda m: f"{m.fps:.1f}",
            low=0,
            high=max(2 * record.alone_fps, *(m.fps for m in record.moments)),
            style=lambda _: "green",
            height=3,
        )
        yield Strip(
            label="peer's camera",
            value=lambda m: m.second.fps,
            text=lambda m: f"{m.second.fps:.1f}",
            low=0,
            high=BURST_RATIO * record.alone_fps,
            style=lambda _: "green",
        )
        yield Strip(
            label="link, measured",
            value=lambda m: m.measured_mbps or 0,
            text=lambda m: mbps_text(m.measured_mbps),
            low=0,
            high=record.story.good_link_mbps,
            style=lambda _: "blue",
        )
        yield Strip(
            label="cut",
            value=lambda m: m.split or 0,
            text=lambda m: f"{m.split} of {m.block_count}",
            low=0,
            high=self._now.block_count,
            style=lambda _: "white",
        )
        for node in NODES:
            yield from self._board_strips(node)

    def _board_strips(self, node: str) -> Iterator[Strip]:
        limit_c = self._now.status.temperature_limit_c
        yield Strip(
            label=f"{node} heat",
            value=lambda m: m.temperature_c[node],
            text=lambda m: f"{m.temperature_c[node]:.0f} °C",
            low=35,
            high=limit_c + 5,
            style=lambda value_c: _heat_style(limit_c - value_c),
            height=2,
        )
        yield Strip(
            label=f"{node} clock",
            value=lambda m: m.clock_mhz[node],
            text=lambda m: f"{m.clock_mhz[node]} MHz",
            low=LEVELS_KHZ[0] / 1000,
            high=LEVELS_KHZ[-1] / 1000,
            style=lambda _: NODE_STYLES[node],
        )

    def _plan(self, width: int) -> Iterator[Text]:
        """That of the camera which has the more frames."""
        second = self._now.second
        plan = second.plan or self._now.status.plan
        yield Text(_help_text(second)) if second.plan else self._clocks_asked()
        routes = sorted(plan.routes if plan else (), key=lambda route: -route.share)[:ROUTE_LINES]
        for route in routes:
            yield self._route(route, width)
        # A steady height keeps the lines below from jumping.
        yield from (Text() for _ in range(ROUTE_LINES - len(routes)))

    def _clocks_asked(self) -> Text:
        plan = self._now.status.plan
        asked = ", ".join(f"{node} {mhz:.0f}" for node, mhz in self._now.asked_mhz.items())
        heading = Text.assemble((printable(self._now.status.policy), "bold"), f" asks: {asked} MHz")
        if plan and plan.predicted:
            heading.append(f"; limited by {plan.predicted.bottleneck}", "dim")
        for node, mhz in self._now.ceiling_mhz.items():
            heading.append(f"; {node}'s guard allows {mhz}", "red")
        return heading

    def _route(self, route: Route, width: int) -> Text:
        line = Text(f"{route.share:.0%} of frames".rjust(MARGIN - 2) + "  ")
        if width < NARROWEST_CHART:
            return Text(f"{route.share:4.0%} {route.label}")
        for stage in route.stages:
            start, end = (round(width * block / self._now.block_count) for block in stage.span)
            blocks = f"{stage.node} {stage.start}:{stage.end}"
            packed = blocks if stage.codec == "raw" else f"{stage.codec} > {blocks}"
            names = (packed, blocks, stage.node, "")
            name = next(name for name in names if len(name) <= end - start)
            line.append(name.center(end - start), f"black on {NODE_STYLES[stage.node]}")
        return line

    def _counts(self) -> Text:
        now = self._now
        return Text.assemble(
            f"{now.delivered + now.second.delivered} results checked, ",
            (f"{now.wrong} wrong", "bold red" if now.wrong else "green"),
            (f".  One board alone does {self._record.alone_fps:.1f} frames/s.", "dim"),
        )


def plain_line(moment: Moment) -> str:
    """The same readings for a log or a pipe."""
    boards = "  ".join(
        f"{node} {moment.temperature_c[node]:.0f} C {moment.clock_mhz[node]:4} MHz"
        for node in NODES
    )
    second = moment.second
    if second.plan:
        return (
            f"{moment.elapsed_s:3.0f} s {second.fps:6.1f} frames/s  {boards}  {_help_text(second)}"
        )
    return (
        f"{moment.elapsed_s:3.0f} s {moment.fps:6.1f} frames/s  {boards}  "
        f"link {mbps_text(moment.measured_mbps):>10}  cut {moment.split} of {moment.block_count}"
    )


def _help_text(second: SecondCamera) -> str:
    return f"the head does {second.helped_ratio:.0%} of the peer's work; {second.dropped} dropped"


def mbps_text(mbps: float | None) -> str:
    return "unknown" if mbps is None else f"{mbps:.{1 if mbps < 10 else 0}f} Mbit/s"


def _heat_style(headroom_c: float) -> str:
    if headroom_c > WARM_BELOW_LIMIT_C:
        return "bright_black"
    return "yellow" if headroom_c > 0 else "red"


@contextlib.contextmanager
def screen_on(console: Console) -> Iterator[Show]:
    """Gives a function to call after each new moment."""
    if console.is_interactive and not console.options.ascii_only:
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            yield lambda record: live.update(LiveView(record), refresh=True)
    else:
        yield lambda record: _print_news(console, record)


def _print_news(console: Console, record: Record) -> None:
    now, before = record.moments[-1], record.moments[-2:-1]
    interval_s = max(1.0, record.story.length_s / PLAIN_LINES)
    if not before:
        console.out(record.story.disclaimer)
    if not before or before[0].chapter != now.chapter:
        console.out(now.chapter.caption)
    if before and before[0].elapsed_s // interval_s != now.elapsed_s // interval_s:
        console.out(plain_line(now))
