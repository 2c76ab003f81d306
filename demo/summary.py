"""How the demo went: the document that `--json` prints, and its form for people."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from statistics import fmean

from msgspec import Struct
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from placerd.demo.feeder import Feeder
from placerd.demo.record import Moment, Record
from placerd.demo.story import BURST_RATIO
from placerd.support.logs import printable

SUMMARY_VERSION = 1


class ChapterSummary(Struct, frozen=True, kw_only=True):
    title: str
    fps: float
    link_mbps: float
    hottest_c: float
    splits_used: list[int]
    frequencies_mhz_used: list[int]


class BurstSummary(Struct, frozen=True, kw_only=True):
    """What became of the frames of the peer's own camera."""

    offered_fps: float
    delivered_ratio: float
    helped_ratio: float
    """The head's part of the computing."""


class DemoSummary(Struct, frozen=True, kw_only=True):
    version: int = SUMMARY_VERSION
    model: str
    policy: str
    """The one that was deciding. If it ever failed over, the one that took its place."""
    completed: bool
    """False if the story was interrupted."""
    frames: int
    lost: int
    """Sent, and never answered with outputs."""
    wrong: int
    splits_used: list[int]
    frequencies_mhz_used: list[int]
    alone_fps: float
    chapters: list[ChapterSummary]
    notices: list[str]
    burst: BurstSummary | None = None

    @property
    def failure(self) -> str | None:
        if self.lost or self.wrong:
            return f"{self.lost} frames were lost and {self.wrong} were wrong"
        if not self.completed:
            return "the demo was interrupted"
        return None if self.frames else "no frame was delivered"


def summarise(
    record: Record, feeders: Collection[Feeder], notices: Sequence[str], *, completed: bool
) -> DemoSummary:
    moments = record.moments
    policies = {moment.status.policy for moment in moments}
    problems = (str(problem) for moment in moments for problem in moment.status.problems)
    errors = [f"A frame failed: {feeder.error}" for feeder in feeders if feeder.error]
    return DemoSummary(
        model=record.model_name,
        policy=min(policies - {"dqn"}, default="dqn"),
        completed=completed,
        frames=sum(feeder.delivered for feeder in feeders),
        lost=sum(feeder.sent - feeder.delivered for feeder in feeders),
        wrong=sum(feeder.wrong for feeder in feeders),
        splits_used=_splits(moments),
        frequencies_mhz_used=_frequencies_mhz(moments),
        alone_fps=round(record.alone_fps, 1),
        chapters=[
            _chapter(record, list(part)) for _, part in groupby(moments, lambda m: m.chapter)
        ],
        notices=[*notices, *dict.fromkeys(problems), *errors],
        burst=_burst(record),
    )


def _burst(record: Record) -> BurstSummary | None:
    seen = [moment.second for moment in record.moments if moment.second.delivered]
    if not seen:
        return None
    return BurstSummary(
        offered_fps=round(BURST_RATIO * record.alone_fps, 1),
        delivered_ratio=round(seen[-1].delivered / (seen[-1].delivered + seen[-1].dropped), 3),
        helped_ratio=round(fmean(each.helped_ratio for each in seen), 2),
    )


def _chapter(record: Record, moments: Sequence[Moment]) -> ChapterSummary:
    first, last = moments[0], moments[-1]
    duration_s = last.elapsed_s - first.elapsed_s
    frames = last.delivered - first.delivered + last.second.delivered - first.second.delivered
    return ChapterSummary(
        title=first.chapter.title,
        fps=round(frames / duration_s if duration_s else last.fps, 1),
        link_mbps=record.story.link_mbps(first.chapter),
        hottest_c=round(max(max(moment.temperature_c.values()) for moment in moments), 1),
        splits_used=_splits(moments),
        frequencies_mhz_used=_frequencies_mhz(moments),
    )


def _splits(moments: Sequence[Moment]) -> list[int]:
    return sorted({m.split for m in moments if m.agents_choice and m.split is not None})


def _frequencies_mhz(moments: Sequence[Moment]) -> list[int]:
    """A level counts if it was under the guard's ceiling, if any, when it was first asked for."""
    levels: set[int] = set()
    before: dict[str, int] = {}
    for moment in moments:
        for node, mhz in moment.asked_mhz.items():
            free = moment.agents_choice and mhz < moment.ceiling_mhz.get(node, math.inf)
            if free and mhz != before.get(node):
                levels.add(mhz)
        before = moment.asked_mhz
    return sorted(levels)


def render(summary: DemoSummary) -> RenderableType:
    return Group(_chapter_table(summary), *_verdict(summary))


def _chapter_table(summary: DemoSummary) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Mbit/s", "hottest", "frames/s", "vs. alone", "cuts", "MHz"):
        table.add_column(heading, justify="right", overflow="fold")
    for chapter in summary.chapters:
        table.add_row(
            chapter.title,
            f"{chapter.link_mbps:g}",
            f"{chapter.hottest_c:.0f} C",
            f"{chapter.fps:.1f}",
            f"{chapter.fps / summary.alone_fps:.2f}" if summary.alone_fps else "-",
            _span(chapter.splits_used),
            _span(chapter.frequencies_mhz_used),
        )
    return table


def _verdict(summary: DemoSummary) -> Iterator[Text]:
    yield Text(
        f"Policy {summary.policy} asked for cuts {_list(summary.splits_used)} "
        f"and clocks of {_list(summary.frequencies_mhz_used)} MHz."
    )
    if burst := summary.burst:
        yield Text(
            f"The second camera offered {BURST_RATIO} times what a board does alone. "
            f"{burst.delivered_ratio:.0%} was delivered; "
            f"the head did {burst.helped_ratio:.0%} of the work."
        )
    yield Text(
        f"{summary.frames} frames checked against the whole model: "
        f"{summary.lost} lost, {summary.wrong} wrong.",
        "bold red" if summary.lost or summary.wrong else "bold green",
    )
    for notice in summary.notices:
        yield Text(printable(notice), "yellow")


def _list(values: Sequence[int]) -> str:
    return ", ".join(map(str, values)) or "none"


def _span(values: Sequence[int]) -> str:
    return _list(values) if len(values) <= 2 else f"{values[0]} to {values[-1]}"
