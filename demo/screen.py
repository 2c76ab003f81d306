"""Where the story is shown: a live view on a terminal, and plain lines anywhere else."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from placerd.demo.record import Record
from placerd.demo.view import LiveView, plain_line

PLAIN_LINES = 30

Show = Callable[[Record], None]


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
