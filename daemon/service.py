"""Starts a daemon's parts in order, runs them until a signal, and stops them in reverse."""

import contextlib
import logging
import math
import socket
import time
from pathlib import Path

import msgspec

from placerd.core.names import EVERY_NODE
from placerd.core.signing import Signer
from placerd.daemon import assembly
from placerd.daemon.children.sources import Sources
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.daemon.command_queue import CommandQueue
from placerd.daemon.commands import control_socket
from placerd.daemon.commands.gate import CommandGate
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import Config
from placerd.daemon.config.file import load_config
from placerd.daemon.config.models import models_of
from placerd.daemon.config.secrets import read_keys
from placerd.daemon.guard_loop import GuardLoop
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.home_assistant import Discovery
from placerd.daemon.mqtt.protocol import HEARTBEAT_S, Stamper, Topics
from placerd.daemon.mqtt.stale_topics import clear_stale_topics
from placerd.daemon.node import Node
from placerd.daemon.own_models import OwnModels
from placerd.daemon.planning.head import MIN_PERIOD_S
from placerd.daemon.reporter import Reporter
from placerd.daemon.serving.handle import ServerHandle, make_servers
from placerd.daemon.status.metrics import MetricsServer
from placerd.daemon.status.notify import Notifier
from placerd.daemon.status.status import Status, Totals
from placerd.support.addresses import listen_for_peers, parse_address
from placerd.support.child import Child
from placerd.support.logs import set_level
from placerd.support.periodic import Periodic
from placerd.support.signals import Signals

log = logging.getLogger(__name__)

# A loop that has not finished a tick for this long, on top of its period, has stalled.
STALLED_AFTER_S = 15.0
# A guard that looks less often must keep more heat in reserve, which costs clock.
MAX_GUARD_PERIOD_S = 1.0


def serve(config_path: Path | None, signals: Signals, *, dry_run: bool) -> None:
    config = load_config(config_path, check_files=True, isolate_models=True)
    set_level(config.node.log_level)
    with contextlib.ExitStack() as stack:
        service = _Service(config, config_path, stack, dry_run=dry_run)
        service.start()
        while signals.wait_for_reload():
            service.commands.reload_soon()
        log.info("stopping")
        service.notifier.stopping()


class _Service:
    """Whatever must be undone goes on `stack`. The board is first, so its clocks come back last."""

    def __init__(
        self,
        config: Config,
        config_path: Path | None,
        stack: contextlib.ExitStack,
        *,
        dry_run: bool,
    ) -> None:
        self._config = config
        self._stack = stack
        self._keys = self._next_keys = read_keys(config)
        self._signer = Signer(*self._keys)
        self._topics = Topics(config.cluster.name)
        self._stamper = Stamper(time.monotonic())
        self._agent = Periodic("agent", _agent_period_s(config), self._tick)
        self.notifier = Notifier()
        self._settings = Settings(config)
        self._settings.restore()

        self._guard = GuardLoop(
            assembly.open_board(config, stack, dry_run=dry_run),
            period_s=_guard_period_s(config),
            limit_c=config.control.temperature_limit_c,
            now_s=time.monotonic(),
            on_tick=self._feed_watchdog,
            caps=lambda: self._settings.caps,
            on_duty_change=self._agent.wake,
        )
        self._broker = assembly.make_broker(config, self._stamper)
        self._discovery = Discovery(self._broker) if self._broker else None
        self._announce(config)
        self._link: socket.socket | None = None
        self._takes_frames = bool(self._settings.models)
        self._added = contextlib.ExitStack()  # What a reload has started.
        self._node = self._make_node(dry_run=dry_run)
        self._node.cluster_keys = self._keys
        self._servers = make_servers(config)
        self._reporter = Reporter(
            self._node,
            servers=self._servers,
            broker=self._broker,
            notifier=self.notifier,
            now_s=time.monotonic(),
        )
        self.commands = CommandQueue(
            self._settings,
            self._node.models,
            self._node.sources,
            config_path=config_path,
            status=lambda: self._reporter.status,
            wake=self._agent.wake,
            prepare=self._prepare_for,
            on_reloaded=self._on_reloaded,
        )

    def start(self) -> None:
        config, stack = self._config, self._stack
        if config.metrics.listen:
            listen = parse_address(config.metrics.listen)
            stack.enter_context(MetricsServer(listen, self._snapshot, self._is_healthy))
        stack.enter_context(control_socket.serve(config.node.control_socket, self.commands.answer))
        self._run(self._guard.sleeper)
        if self._broker:
            self._take_commands(self._broker)
            clear_stale_topics(self._broker, lambda: self._settings.config)
            stack.enter_context(self._broker)
        if self._node.worker:
            self._run(self._node.worker.child)
        stack.enter_context(self._added)
        self._run(self._node.sources)
        for server in self._servers:
            self._run(server)
        if cluster := self._node.cluster:
            stack.callback(lambda: cluster.leave(time.monotonic()))
        stack.callback(self.commands.close)
        self._run(self._agent)
        log.info("%s is running as a %s", config.node.id, self._reporter.status.role)
        self.notifier.ready()

    def _tick(self, now_s: float) -> None:
        if self._broker:
            self._broker.revive()
        self.commands.run_waiting(now_s)
        try:
            self._node.step(now_s)
            self._reporter.report(now_s)
        finally:
            self.commands.send_replies()
        config = self._settings.config
        if self._guard.sleeper.period_s != _guard_period_s(config):
            self._guard.sleeper.period_s = _guard_period_s(config)
        self._agent.period_s = _agent_period_s(config)

    def _run(self, part: Periodic | Child | Sources | ServerHandle) -> None:
        part.start()
        self._stack.callback(part.stop)

    def _make_node(self, *, dry_run: bool) -> Node:
        config, stack, broker = self._config, self._stack, self._broker
        wake = self._agent.wake
        cluster = None
        if broker and self._keys:
            listen = parse_address(config.cluster.listen)
            link = self._link = stack.enter_context(listen_for_peers(listen))
            cluster = assembly.make_cluster(
                config,
                broker=broker,
                link=link,
                signer=self._signer,
                stamper=self._stamper,
                wake=wake,
            )
        elif broker:
            log.info("there is no cluster.key_file, so this node works alone")
        return Node(
            self._settings,
            self._guard,
            worker=self._make_worker(config, stack),
            models=stack.enter_context(contextlib.closing(OwnModels(self._settings))),
            cluster=cluster,
            sources=Sources(config, broker),
            dry_run=dry_run,
        )

    def _make_worker(self, config: Config, stack: contextlib.ExitStack) -> WorkerHandle | None:
        return assembly.make_worker(
            config,
            stack,
            link=self._link,
            key=self._keys[0] if self._keys else None,
            report_period_s=self._agent.period_s / 2,
            wake=self._agent.wake,
        )

    def _prepare_for(self, config: Config) -> None:
        """What may fail, before a reload applies."""
        if self._keys:
            self._next_keys = read_keys(config) or self._keys
        self._take_frames_for(config)

    def _on_reloaded(self, config: Config) -> None:
        if self._next_keys != self._keys:
            self._node.cluster_keys = self._keys = self._next_keys
            self._signer.use(self._keys)
            rotating = len(self._keys) > 1
            log.info("accepting %s", "two cluster keys" if rotating else "only one cluster key")
        self._announce(config)

    def _take_frames_for(self, config: Config) -> None:
        """A node that a reload gives its first model needs a worker that has the local socket."""
        if self._takes_frames or not models_of(config):
            return
        old, worker = self._node.worker, self._make_worker(config, self._added)
        assert worker
        if old:
            old.child.stop()
            worker.restarts = old.restarts
        worker.child.start()
        self._added.callback(worker.child.stop)
        self._node.worker, self._takes_frames = worker, True

    def _announce(self, config: Config) -> None:
        if self._discovery and config.mqtt.home_assistant:
            self._discovery.announce(config)

    def _take_commands(self, broker: Broker) -> None:
        node = self._config.node.id
        reply_topic = self._topics.of(node, "reply")
        gate = CommandGate(
            mode=lambda: self._settings.config.mqtt.commands,
            signer=self._signer if self._keys else None,
            stamper=self._stamper,
            submit=self.commands.submit,
            send_reply=lambda reply: broker.publish_reliably(
                reply_topic, msgspec.json.encode(reply)
            ),
        )
        for receiver in (node, EVERY_NODE):
            topic = self._topics.of(receiver, "command")
            broker.subscribe(topic, lambda message: gate.receive(message, time.monotonic()))

    def _feed_watchdog(self, now_s: float) -> None:
        """Called by the guard's loop, so both loops must be alive."""
        if not _has_stalled(self._agent):
            self.notifier.feed_watchdog(now_s)

    def _is_healthy(self) -> bool:
        return not any(map(_has_stalled, (self._guard.sleeper, self._agent)))

    def _snapshot(self) -> tuple[Status, Totals]:
        loops = (self._guard.sleeper, self._agent)
        return self._reporter.status, msgspec.structs.replace(
            self._reporter.totals,
            tick_overruns={loop.name: loop.overruns for loop in loops},
            tick_age_s={loop.name: time.monotonic() - loop.last_tick_s for loop in loops},
        )


def _guard_period_s(config: Config) -> float:
    return min(config.control.period_s, MAX_GUARD_PERIOD_S)


def _agent_period_s(config: Config) -> float:
    """A whole fraction of the control period that is short enough for the heartbeat."""
    period_s = max(config.control.period_s, MIN_PERIOD_S)
    return period_s / math.ceil(period_s / HEARTBEAT_S)


def _has_stalled(loop: Periodic) -> bool:
    return time.monotonic() - loop.last_tick_s > loop.period_s + STALLED_AFTER_S
