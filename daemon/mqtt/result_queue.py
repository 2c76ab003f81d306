"""Sends a source's results to the broker, and says what became of each.

Results have a connection of their own, with little in flight, so that heartbeats and replies never
stand behind them: not in paho's queue, not in the kernel's, and not in a slow link's. The source's
retained topics go the same way, since only a connection of its own can leave a will for it.
"""

import collections
import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Callable, Mapping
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
class _Message:
    topic: str
    payload: bytes
    queued_s: float
    on_done: Callable[[bool], None] = lambda _delivered: None
    retain: bool = False
    attempts: int = 0


class ResultQueue:
    """With `reliable`, results wait for the broker, and are sent again if the connection drops.

    The broker sets `will_topic` to `offline` if the connection ends without `stop`.
    """

    def __init__(
        self, broker: Broker, topic: str, *, name: str, will_topic: str, reliable: bool = False
    ) -> None:
        self.connected = False
        self.reliable = reliable
        self._broker, self._topic, self._name, self._will_topic = broker, topic, name, will_topic
        self._retained: dict[str, bytes] = {}
        self._outdated: dict[str, None] = {}
        """The retained topics whose latest payload has yet to be sent, in order."""
        self._changed = threading.Condition()
        self._queued: collections.deque[_Message] = collections.deque()
        self._queued_bytes = 0
        self._sent: collections.deque[_Message] = collections.deque()
        self._client: mqtt.Client | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="results", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Give what is waiting a moment to be acknowledged, and hang up."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self.connected and (self._sent or self._queued or self._outdated)),
                STOP_TIMEOUT_S,
            )
            self._stopping.set()
            self._changed.notify_all()
            client, unsent = self._client, {each: self._retained[each] for each in self._outdated}
        if client:
            # Hanging up cancels the will, so these must not be left behind.
            for topic, payload in unsent.items():
                client.publish(topic, payload, retain=True)
            client.disconnect()

    def retain(self, payloads: Mapping[str, bytes]) -> None:
        """Keep these on the broker, by topic, and clear those that were given before but not now.

        They go ahead of results. A slow broker gets only the latest of each.
        """
        with self._changed:
            cleared = {topic: b"" for topic in self._retained if topic not in payloads}
            for topic, payload in (cleared | dict(payloads)).items():
                if self._retained.get(topic) != payload:
                    self._retained[topic], self._outdated[topic] = payload, None
                    self._changed.notify_all()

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
                lambda: self._queued_bytes < FULL_BYTES or not (self.reliable or self.connected),
                timeout_s,
            )

    def put(self, payload: bytes, on_done: Callable[[bool], None]) -> None:
        """`on_done` is told, on any thread, whether the broker got it. It must be quick."""
        with self._changed:
            self._queued.append(_Message(self._topic, payload, time.monotonic(), on_done))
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

    def _take(self) -> _Message:
        result = self._queued.popleft()
        self._queued_bytes -= len(result.payload)
        self._changed.notify_all()
        return result

    def _run(self) -> None:
        # A new client each time, because paho would send an old one's results again, however stale.
        while not self._stopping.is_set():
            client = self._client = self._broker.side_client(self._name, keepalive_s=KEEPALIVE_S)
            client.will_set(self._will_topic, b"offline", qos=1, retain=True)
            client.on_message = self._on_availability
            client.on_socket_open = _tune
            client.on_connect = self._on_connect
            client.on_connect_fail = client.on_disconnect = self._on_disconnect
            client.on_publish = self._on_acknowledged
            client.loop_start()
            while message := self._next_to_send(client):
                # Outside the lock: paho holds one of its own when it calls back.
                client.publish(message.topic, message.payload, qos=1, retain=message.retain)
            if not self._stopping.is_set():
                client.disconnect()
                with contextlib.suppress(AttributeError):  # Its thread has just ended.
                    client.loop_stop()
                self._stopping.wait(RECONNECT_DELAY_S)

    def _next_to_send(self, client: mqtt.Client) -> _Message | None:
        """Wait for it. None once this client's connection is over."""
        with self._changed:
            while self._client is client and not self._stopping.is_set():
                if self.connected and (message := self._take_next()):
                    self._sent.append(message)
                    return message
                if not self._changed.wait(REVIVE_PERIOD_S) and self._client is client:
                    client.loop_start()  # Does nothing unless an exception has ended its thread.
        return None

    def _take_next(self) -> _Message | None:
        if self._outdated and len(self._sent) < MAX_UNACKNOWLEDGED:
            topic = next(iter(self._outdated))
            del self._outdated[topic]
            return _Message(topic, self._retained[topic], time.monotonic(), retain=True)
        return self._take() if self._queued and self._has_window() else None

    def _has_window(self) -> bool:
        if not self._sent:
            return True
        size = sum(len(each.payload) for each in self._sent) + len(self._queued[0].payload)
        # One that was on its way when a connection dropped goes alone, in case it was the cause.
        return (
            len(self._sent) < MAX_UNACKNOWLEDGED
            and size <= MAX_UNACKNOWLEDGED_BYTES
            and not any(each.attempts for each in self._sent)
        )

    def _on_connect(
        self, client: mqtt.Client, _userdata: object, _flags: object, reason: ReasonCode, _: object
    ) -> None:
        if reason.is_failure:
            return
        client.subscribe(self._will_topic)
        with self._changed:
            if self._client is client:
                # The broker may have restarted, and forgotten them.
                self.connected, self._outdated = True, dict.fromkeys(self._retained)
                self._changed.notify_all()

    def _on_availability(self, _client: mqtt.Client, _data: object, news: mqtt.MQTTMessage) -> None:
        """The will of an earlier connection can come minutes late, after a power cut."""
        with self._changed:
            is_online = self._retained.get(self._will_topic) == b"online"
            if is_online and news.payload == b"offline" and not news.retain:
                self._outdated[self._will_topic] = None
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
                if self.reliable and not result.retain and result.attempts < MAX_ATTEMPTS:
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
