"""Records the load that a running head is offered, and its links, for `evaluate` to replay."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from placerd.core.errors import PlacerdError
from placerd.core.names import pick_model
from placerd.daemon.status.status import FrameStatus, Status
from placerd.support.files import replacing

LOAD_FILE = "load.csv"
TRACES_FILE = "traces.csv"
# A shorter row would turn a single frame into a burst.
MIN_ROW_S = 0.75


class Recording:
    """Give it the status a few times a second.

    Rows follow the daemon's own counts and their times, so no frame is missed or counted twice.
    """

    def __init__(self, status: Status, model: str | None = None) -> None:
        if status.role != "head":
            raise PlacerdError(f"{status.node} has no model, so no load; record on the head")
        if not status.models:
            raise PlacerdError(
                f"the daemon is placerd {status.software}, which does not count arrivals; "
                "restart it, so that it runs this version"
            )
        self.model = pick_model(status.models, model)
        self.seconds = self.blocked_s = 0.0
        self.frames = 0
        self.load: list[tuple[float, float]] = []
        """When each row starts, and its frames/s."""
        self.links: dict[str, list[tuple[float, float]]] = {}
        """Likewise, Mbit/s by the link's name."""
        self._last = self._counts(status)

    def add(self, status: Status) -> None:
        counts, last = self._counts(status), self._last
        elapsed_s, frames = counts.counted_s - last.counted_s, counts.offered - last.offered
        if elapsed_s < 0 or frames < 0:  # The daemon has restarted.
            self._last = counts
        elif elapsed_s >= MIN_ROW_S:
            self.load.append((self.seconds, frames / elapsed_s))
            self._add_links(status)
            self._last = counts
            self.seconds += elapsed_s
            self.frames += frames
            self.blocked_s += counts.blocked_s - last.blocked_s

    def save(self, folder: Path) -> None:
        _write(folder / LOAD_FILE, ("time_s", "fps"), map(_figures, self.load))
        rows = ((name, *_figures(row)) for name, link in self.links.items() for row in link)
        _write(folder / TRACES_FILE, ("trace", "time_s", "mbps"), rows)

    def _counts(self, status: Status) -> FrameStatus:
        return status.models[pick_model(status.models, self.model)].frames

    def _add_links(self, status: Status) -> None:
        """A link starts when it is first measured, and carries nothing while its peer is away."""
        measured = {
            f"{status.node} to {peer.node}": peer.bandwidth_mbps
            for peer in status.peers
            if peer.bandwidth_mbps is not None
        }
        for name, mbps in (dict.fromkeys(self.links, 0.0) | measured).items():
            self.links.setdefault(name, []).append((self.seconds, mbps))


def _figures(row: tuple[float, float]) -> tuple[str, str]:
    # Not three decimals, which a spreadsheet's reader could take for thousands.
    return f"{row[0]:.2f}", f"{row[1]:.4f}"


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
