"""Sends a source's results to the broker, and says what became of each.

Results have a connection of their own, with little in flight, so that heartbeats and replies never
stand behind them: not in paho's queue, not in the kernel's, and not in a slow link's.
"""

import collections
import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.reasoncodes import ReasonCode

from placerd.daemon.mqtt.broker import Broker

# Sent and not yet acknowledged. One result may always be, however large.
MAX_UNACKNOWLEDGED = 64
MAX_UNACKNOWLEDGED_BYTES = 64 << 10
# Linux doubles this. It is all that results can put ahead of a heartbeat: 0.7 s at 100 kB/s.
SEND_BUFFER_BYTES = 32 << 10
# Past this, a source that can wait does.
FULL_BYTES = 32 << 10
# Results that cannot wait give way to newer ones past these.
MAX_QUEUED_BYTES = 2 << 20
MAX_QUEUED_S = 2.0
# A ping waits behind the result that is being sent, which can be 1 MB on a slow link.
KEEPALIVE_S = 120
# So it is for the kernel to notice a link that has stopped carrying anything.
DEAD_LINK_MS = 20_000
RECONNECT_DELAY_S = 1.0
REVIVE_PERIOD_S = 5.0
# A broker hangs up on a result that is over its limit, each time.
MAX_ATTEMPTS = 5
STOP_TIMEOUT_S = 2.0


@dataclass
class _Result:
    payload: bytes
    on_done: Callable[[bool], None]
    queued_s: float
    attempts: int = 0


class ResultQueue:
    """With `reliable`, results wait for the broker, and are sent again if the connection drops."""

    def __init__(self, broker: Broker, topic: str, *, name: str, reliable: bool) -> None:
        self.connected = False
        self._broker, self._topic, self._name, self._reliable = broker, topic, name, reliable
        self._changed = threading.Condition()
        self._queued: collections.deque[_Result] = collections.deque()
        self._queued_bytes = 0
        self._sent: collections.deque[_Result] = collections.deque()
        self._client: mqtt.Client | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="results", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Send no more, but give what is on its way a moment to be acknowledged."""
        with self._changed:
            self._stopping.set()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._sent, STOP_TIMEOUT_S)
            client = self._client
        if client:
            client.disconnect()

    @property
    def delay_s(self) -> float:
        """How long the oldest result has been waiting."""
        with self._changed:
            oldest = next(itertools.chain(self._sent, self._queued), None)
        return time.monotonic() - oldest.queued_s if oldest else 0.0

    def wait_for_room(self, timeout_s: float) -> bool:
        """For a source that can wait. While the broker is away, only a reliable queue fills."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._queued_bytes < FULL_BYTES or not (self._reliable or self.connected),
                timeout_s,
            )

    def put(self, payload: bytes, on_done: Callable[[bool], None]) -> None:
        """`on_done` is told, on any thread, whether the broker got it. It must be quick."""
        with self._changed:
            self._queued.append(_Result(payload, on_done, time.monotonic()))
            self._queued_bytes += len(payload)
            self._changed.notify_all()

    def drop_stale(self) -> None:
        """Give up on results that are too old or too many. The newest waits for a slow broker."""
        with self._changed:
            while len(self._queued) > (1 if self.connected else 0) and (
                self._queued_bytes > MAX_QUEUED_BYTES
                or time.monotonic() - self._queued[0].queued_s > MAX_QUEUED_S
            ):
                self._take().on_done(False)

    def _take(self) -> _Result:
        result = self._queued.popleft()
        self._queued_bytes -= len(result.payload)
        self._changed.notify_all()
        return result

    def _run(self) -> None:
        # A new client each time, because paho would send an old one's results again, however stale.
        while not self._stopping.is_set():
            client = self._client = self._broker.side_client(self._name, keepalive_s=KEEPALIVE_S)
            client.on_socket_open = _tune
            client.on_connect = self._on_connect
            client.on_connect_fail = client.on_disconnect = self._on_disconnect
            client.on_publish = self._on_acknowledged
            client.loop_start()
            while result := self._next_to_send(client):
                # Outside the lock: paho holds one of its own when it calls back.
                client.publish(self._topic, result.payload, qos=1)
            if not self._stopping.is_set():
                client.disconnect()
                with contextlib.suppress(AttributeError):  # Its thread has just ended.
                    client.loop_stop()
                self._stopping.wait(RECONNECT_DELAY_S)

    def _next_to_send(self, client: mqtt.Client) -> _Result | None:
        """Wait for it. None once this client's connection is over."""
        with self._changed:
            while self._client is client and not self._stopping.is_set():
                if self.connected and self._queued and self._has_window():
                    self._sent.append(self._take())
                    return self._sent[-1]
                if not self._changed.wait(REVIVE_PERIOD_S) and self._client is client:
                    client.loop_start()  # Does nothing unless an exception has ended its thread.
        return None

    def _has_window(self) -> bool:
        if not self._sent:
            return True
        size = sum(len(each.payload) for each in self._sent) + len(self._queued[0].payload)
        # One that was on its way when a connection dropped goes alone, in case it was the cause.
        return (
            len(self._sent) < MAX_UNACKNOWLEDGED
            and size <= MAX_UNACKNOWLEDGED_BYTES
            and not self._sent[0].attempts
        )

    def _on_connect(
        self, client: mqtt.Client, _userdata: object, _flags: object, reason: ReasonCode, _: object
    ) -> None:
        with self._changed:
            if self._client is client and not reason.is_failure:
                self.connected = True
                self._changed.notify_all()

    def _on_acknowledged(self, client: mqtt.Client, *_details: object) -> None:
        with self._changed:
            if self._client is client and self._sent:
                # MQTT acknowledges in the order of sending.
                self._sent.popleft().on_done(True)
                self._changed.notify_all()

    def _on_disconnect(self, client: mqtt.Client, *_details: object) -> None:
        with self._changed:
            if self._client is not client:
                return
            self._client, self.connected = None, False
            while self._sent:
                result = self._sent.pop()
                result.attempts += 1
                if self._reliable and result.attempts < MAX_ATTEMPTS:
                    self._queued.appendleft(result)
                    self._queued_bytes += len(result.payload)
                else:
                    result.on_done(False)
            self._changed.notify_all()


def _tune(_client: mqtt.Client, _userdata: object, connection: Any) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_LINK_MS)
