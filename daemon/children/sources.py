"""A node's sources, which reloads add, change and remove, and operators stop and start."""

import collections
import concurrent.futures
import logging
from collections.abc import Callable, Iterator, Mapping

from placerd.core.errors import PlacerdError
from placerd.core.problem import Problem
from placerd.daemon.children.source_handle import SourceHandle
from placerd.daemon.config.config import Config
from placerd.daemon.config.sources import sources_of
from placerd.daemon.mqtt.broker import Broker

log = logging.getLogger(__name__)

# Ending a process takes milliseconds. One that is stuck takes seconds, which the agent cannot wait.
CHANGE_WAIT_S = 0.5


class Sources:
    """For the agent's thread. Processes are started and ended on another, in the order asked."""

    def __init__(self, config: Config, broker: Broker | None) -> None:
        self._broker = broker
        self._changer = concurrent.futures.ThreadPoolExecutor(1, "sources")
        self.by_name = {
            name: SourceHandle(source, config, broker)
            for name, source in sources_of(config).items()
        }

    def start(self) -> None:
        self._make([handle.open for handle in self.by_name.values()])

    def stop(self) -> None:
        self._changer.shutdown()
        # Together, since each may wait for a broker that does not answer.
        with concurrent.futures.ThreadPoolExecutor(len(self.by_name) or 1) as pool:
            list(pool.map(SourceHandle.close, self.by_name.values()))

    def configure(self, config: Config) -> None:
        """A source whose keys are as they were is left alone."""
        before, wanted = self.by_name, sources_of(config)
        changes = [handle.remove for name, handle in before.items() if name not in wanted]
        handles = {}
        for name, source in wanted.items():
            handle = handles[name] = before.get(name) or SourceHandle(source, config, self._broker)
            handle.source = source
            changes.append(handle.update if name in before else handle.open)
        self.by_name = handles
        self._make(changes)

    def set_stopped(self, name: str | None, *, stopped: bool) -> None:
        """Of one source, or with no name of all."""
        if not self.by_name:
            raise PlacerdError("this node has no source")
        if name is not None and name not in self.by_name:
            names = ", ".join(self.by_name)
            raise PlacerdError(f"there is no source {name[:80]!r}; set `source` to one of: {names}")
        handles = list(self.by_name.values()) if name is None else [self.by_name[name]]
        for handle in handles:
            handle.stopped = stopped
        self._make([handle.update for handle in handles])

    @property
    def stopped(self) -> list[str]:
        return [name for name, handle in self.by_name.items() if handle.stopped]

    @property
    def problems(self) -> Iterator[Problem]:
        for handle in self.by_name.values():
            yield from handle.problems

    def note_turns(self, turns_s: Mapping[str, float]) -> None:
        """Say, by model, how long it is from one frame to the next at best."""
        for handle in self.by_name.values():
            handle.turn_s = turns_s.get(handle.source.model, 0.0)

    def take_dropped(self) -> dict[str, int]:
        """The frames that live sources have dropped since the last call, by their model."""
        dropped: collections.Counter[str] = collections.Counter()
        for handle in self.by_name.values():
            dropped[handle.source.model] += handle.take_dropped()
        return dropped

    def _make(self, changes: list[Callable[[], None]]) -> None:
        under_way = [self._changer.submit(_logged, change) for change in changes]
        concurrent.futures.wait(under_way, CHANGE_WAIT_S)


def _logged(change: Callable[[], None]) -> None:
    try:
        change()
    except Exception:
        log.exception("cannot change a source")
