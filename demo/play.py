"""Runs the demo from start to end."""

import contextlib
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.daemon.status.status import Status
from placerd.demo.camera import camera_config
from placerd.demo.cluster import DemoCluster, running_cluster
from placerd.demo.feeder import Feeder
from placerd.demo.record import HEAD, PEER, Moment, Record, SecondCamera
from placerd.demo.rig.node import Sections
from placerd.demo.story import BURST_RATIO, QUIET_RATIO, Story
from placerd.demo.summary import DemoSummary, summarise
from placerd.demo.view import Show
from placerd.demo.workload import DemoWorkload, prepare_workload
from placerd.support.logs import printable

POLL_S = 0.25
# Generous, for a large model on a slow machine. A daemon that dies is noticed at once.
START_TIMEOUT_S = 300.0
# With some models the peer is no help, and the policy is right never to use it.
PEER_GETS_WORK_WITHIN_S = 8.0
# A socket's path may be 107 bytes long, and ours add 35 to the temporary folder's.
MAX_TEMPORARY_PATH = 70

Feeders = Mapping[str, Feeder]
"""By node."""


class Interruption:
    """While entered, SIGTERM and SIGHUP act like Ctrl-C."""

    def __init__(self) -> None:
        self.asked = False
        self._deferred = False

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        """From now on the first signal only sets `asked`. A second one does not wait."""
        self._deferred = True

    def _handle(self, *_: object) -> None:
        patient, self.asked = self._deferred and not self.asked, True
        if not patient:
            raise KeyboardInterrupt


@dataclass(frozen=True, kw_only=True)
class Options:
    seconds: float
    model: Path | None = None
    images: Path | None = None
    metrics_port: int | None = None


def play(
    options: Options, *, say: Callable[[str], None], screen: AbstractContextManager[Show]
) -> DemoSummary:
    """Call on the main thread. An interrupted story still gets its summary."""
    with Interruption() as interruption, _scratch_folder() as folder:
        say("Preparing the model..." if options.model else "Preparing ResNet-18...")
        workload = prepare_workload(folder, options.model, options.images)
        for notice in workload.notices:
            say(printable(notice))
        story = Story.scaled_to(
            length_s=options.seconds, input_bytes=workload.input_bytes, frame_s=workload.frame_s
        )
        record = Record(story, workload.name, alone_fps=1 / workload.frame_s)
        feeders = {HEAD: Feeder(workload.samples), PEER: Feeder(workload.samples, fps=0)}

        say("Starting a broker and two daemons...")
        sections = {HEAD: _head_sections(workload, options), PEER: _peer_sections(workload)}
        with running_cluster(folder, story, sections, options.metrics_port) as cluster:
            _wait_for_peer(cluster)
            cluster.stage(story.chapter_at(0))
            program = "placerd" if shutil.which("placerd") else sys.argv[0]
            say(f"The live page: {cluster.page_url}")
            say(f"Look inside: {program} status --watch -c {cluster.head.config_path}")
            with (
                feeders[HEAD].feeding(cluster.head.frame_socket),
                feeders[PEER].feeding(cluster.peer.frame_socket),
            ):
                _wait_for_first_choice(cluster)
                interruption.defer()
                with screen as show:
                    _tell(cluster, feeders, record, show, interruption)
        notices = [*workload.notices, *_crowding()]
        return summarise(record, feeders.values(), notices, completed=not interruption.asked)


def _head_sections(workload: DemoWorkload, options: Options) -> Sections:
    return {
        "pipeline": {
            "model": str(workload.model_path),
            "input_shapes": workload.input_shapes,
            # Or else whole frames would just be dealt out, and there would be no cut to watch.
            "keep_input_local": options.model is None,
        },
        "source": {"labels": str(workload.labels) if workload.labels else None},
        "sources": {"camera": camera_config(options.images)} if workload.takes_pictures else {},
    }


def _peer_sections(workload: DemoWorkload) -> Sections:
    return {"pipeline": {"model": str(workload.model_path), "input_shapes": workload.input_shapes}}


def _tell(
    cluster: DemoCluster, feeders: Feeders, record: Record, show: Show, interruption: Interruption
) -> None:
    story, started_s = record.story, time.monotonic()
    while not interruption.asked and (elapsed_s := time.monotonic() - started_s) < story.length_s:
        chapter = story.chapter_at(elapsed_s)
        cluster.stage(chapter)
        feeders[HEAD].fps = QUIET_RATIO * record.alone_fps if chapter.burst else math.inf
        feeders[PEER].fps = BURST_RATIO * record.alone_fps if chapter.burst else 0
        if status := cluster.poll():
            record.moments.append(_moment(elapsed_s, status, cluster, feeders, record))
            show(record)
        time.sleep(POLL_S)


def _moment(
    elapsed_s: float, status: Status, cluster: DemoCluster, feeders: Feeders, record: Record
) -> Moment:
    delivered = feeders[HEAD].delivered
    boards = {node.name: node.board for node in (cluster.head, cluster.peer)}
    return Moment(
        elapsed_s=elapsed_s,
        chapter=record.story.chapter_at(elapsed_s),
        status=status,
        temperature_c={name: board.temperature_c for name, board in boards.items()},
        clock_mhz={name: board.clock_khz // 1000 for name, board in boards.items()},
        ceiling_mhz=_ceilings_mhz(cluster.head.observation()),
        fps=record.recent_fps(elapsed_s, delivered, lambda m: m.delivered),
        delivered=delivered,
        wrong=sum(feeder.wrong for feeder in feeders.values()),
        second=_second_camera(elapsed_s, cluster, feeders[PEER], record),
    )


def _second_camera(
    elapsed_s: float, cluster: DemoCluster, feeder: Feeder, record: Record
) -> SecondCamera:
    if not feeder.sent:
        return SecondCamera()
    status, observation = cluster.peer.status(), cluster.peer.observation()
    stages = observation.traffic.stages if observation else ()
    helped_s = sum(stage.compute_s for stage in stages if stage.node == HEAD)
    return SecondCamera(
        delivered=feeder.delivered,
        dropped=feeder.dropped,
        fps=record.recent_fps(elapsed_s, feeder.delivered, lambda m: m.second.delivered),
        helped_ratio=helped_s and helped_s / sum(stage.compute_s for stage in stages),
        plan=status.plan if status else None,
    )


def _ceilings_mhz(observation: Observation | None) -> dict[str, int]:
    nodes = observation.nodes if observation else {}
    return {
        name: level_khz // 1000
        for name, node in nodes.items()
        if node.board.verdict.reason
        for level_khz in node.board.spec.clocks_at(node.board.verdict.ceiling_ratio).values()
    }


def _wait_for_peer(cluster: DemoCluster) -> None:
    def joined(status: Status) -> bool:
        both = filter(None, (status, cluster.peer.status()))
        return sum(peer.usable for each in both for peer in each.peers) == 2

    if not _wait_until(cluster, joined, START_TIMEOUT_S):
        logs = cluster.head.log_tail() + cluster.peer.log_tail()
        raise PlacerdError(f"the peer did not join within {START_TIMEOUT_S:.0f} s{logs}")


def _wait_for_first_choice(cluster: DemoCluster) -> None:
    """The story must not start on a plan from before the peer joined or the link slowed."""

    def shared(status: Status) -> bool:
        routes = status.plan.routes if status.plan else ()
        measured_mbps = max((peer.bandwidth_mbps or 0 for peer in status.peers), default=0)
        return measured_mbps < 2 * cluster.relay.rate_mbps and any(
            stage.node == PEER for route in routes for stage in route.stages
        )

    _wait_until(cluster, shared, PEER_GETS_WORK_WITHIN_S)


def _wait_until(
    cluster: DemoCluster, condition: Callable[[Status], bool], timeout_s: float
) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        if (status := cluster.poll()) and condition(status):
            return True
        time.sleep(POLL_S / 2)
    return False


def _crowding() -> Iterator[str]:
    load, cores = os.getloadavg()[0], len(os.sched_getaffinity(0))
    if load > cores + 1:
        yield f"This machine was busy (load {load:.0f} on {cores} cores), so the rates say little."


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    parent = None if len(tempfile.gettempdir().encode()) <= MAX_TEMPORARY_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="placerd-", dir=parent) as folder:
        yield Path(folder)
