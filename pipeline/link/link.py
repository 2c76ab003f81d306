"""One authenticated connection to another worker: is it alive, and how fast is it?"""

import socket
import time
from typing import Protocol

import msgspec

from placerd.core.observation import Link
from placerd.pipeline.link import bandwidth
from placerd.pipeline.link.connection import Connection
from placerd.pipeline.protocol.link_messages import (
    FEATURES,
    Hello,
    LinkMessage,
    Payload,
    Ping,
    Probe,
    Probed,
    Work,
    WorkResult,
)

PING_PERIOD_S = 0.5
# Four pings. Frames then go elsewhere, which costs little if the silence turns out to be a hiccup.
SILENT_AFTER_S = 2.0
DEAD_AFTER_S = 6.0
# Loading a large model holds Python's lock, and on a Pi for a long time.
BUSY_DEAD_AFTER_S = 120.0
# The rest stays in the worker's own queue, from which a frame can still be withdrawn.
KERNEL_UNSENT_BYTES = 256 << 10
# Linux's number for that option. Some builds of Python lack `socket.TCP_NOTSENT_LOWAT`.
TCP_NOTSENT_LOWAT = 25
# OpenSSL may hold a part of one, which it has read and not yet handed over.
TLS_RECORD_BYTES = 16 << 10
# Far above a probe, or a chunk of a model.
MAX_OTHER_BODY_BYTES = 8 << 20

_DECODER = msgspec.json.Decoder(LinkMessage)


class LinkOwner(Protocol):
    node: str
    busy: bool

    def link_changed(self, link: "PeerLink") -> None: ...

    def link_admits(self, link: "PeerLink", frame: Work | WorkResult, body_bytes: int) -> bool: ...

    def link_received(self, link: "PeerLink", payload: Payload, body: memoryview) -> None: ...


class PeerLink(Connection[LinkMessage]):
    def __init__(self, connection: socket.socket, owner: LinkOwner, *, dialled: str = "") -> None:
        super().__init__(connection, _DECODER)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, KERNEL_UNSENT_BYTES)
        self.peer = dialled
        self.dialled = bool(dialled)
        self.probing = False
        self.greeted = False
        self.features: tuple[str, ...] = ()
        self.error: str | None = None
        self._owner = owner
        self._meter, self._estimate = bandwidth.BandwidthMeter(), bandwidth.BandwidthEstimate()
        self._round_trip_s: float | None = None
        self._heard_s = self._reached_s = self._pinged_s = time.monotonic()
        self._distrust_until_s = 0.0
        self._last_ping: Ping | None = None
        self._last_ping_at_s = 0.0
        self._silent = False
        self._wake_at_bytes = 1
        self.send(Hello(owner.node, FEATURES))
        self.ping()

    @property
    def responsive(self) -> bool:
        """Fit to carry frames now."""
        return self.is_open and self.greeted and not self._silent

    @property
    def alive(self) -> bool:
        """Responsive, or silent for a reason that it gave beforehand."""
        return self.responsive or (self.is_open and self._peer_is_busy)

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._heard_s

    @property
    def measured(self) -> Link | None:
        """The path from here to the other end."""
        if self._estimate.bytes_per_s is None or self._round_trip_s is None:
            return None
        return Link(
            sender=self._owner.node,
            receiver=self.peer,
            bandwidth_bytes_per_s=self._estimate.bytes_per_s,
            round_trip_ms=1000 * self._round_trip_s,
        )

    @property
    def _peer_is_busy(self) -> bool:
        return self._last_ping is not None and self._last_ping.busy

    def tick(self, now_s: float) -> None:
        self._wake_at(1)  # However slow the link has become, its bytes are seen once a tick.
        cut_off_s = now_s - min(self._heard_s, self._reached_s)
        if cut_off_s > (BUSY_DEAD_AFTER_S if self._peer_is_busy else DEAD_AFTER_S):
            self.close("it fell silent")
            return
        if self._silent != (cut_off_s > SILENT_AFTER_S):
            self._silent = not self._silent
            self._owner.link_changed(self)
        if now_s - self._pinged_s > 0.9 * PING_PERIOD_S:
            self.ping()
        self._probe(now_s)

    def excuse(self, stall_s: float) -> None:
        """This process stood still, so the silence in either direction was its own doing."""
        now_s = time.monotonic()
        self._heard_s = min(self._heard_s + stall_s, now_s)
        self._reached_s = min(self._reached_s + stall_s, now_s)
        self._distrust(now_s)

    def ping(self) -> None:
        now_s = self._pinged_s = time.monotonic()
        if self._owner.busy:
            self._distrust(now_s)
        last = self._last_ping
        ping = Ping(
            sent_s=round(now_s, 5),
            echo_s=round(last.sent_s + now_s - self._last_ping_at_s, 5) if last else None,
            deaf=now_s - self._heard_s > 2 * PING_PERIOD_S,
            busy=self._owner.busy,
            bytes_per_s=self._meter.bytes_per_s(now_s),
        )
        self.withdraw(Ping)
        self.send(ping, key=Ping, first=True)

    def on_read(self, messages: int) -> None:
        # Any byte is a sign of life, so a large frame on a slow link never looks like silence.
        now_s = self._heard_s = time.monotonic()
        arrived = bandwidth.arrivals(self._socket)
        self._meter.note(now_s, arrived, completed=messages, mid_message=self._inbox.mid_message)
        # Its pings may be queued behind what is arriving, which would stop if it heard no ACKs.
        if not (self._last_ping and self._last_ping.deaf):
            self._reached_s = now_s
        self._wake_at(1 if self._meter.in_burst else self._inbox.missing_bytes - TLS_RECORD_BYTES)

    def on_header(self, header: LinkMessage, body_bytes: int) -> None:
        """A link is never left unread, since its pings would stop. What has no room is skipped."""
        if self.greeted and isinstance(header, Work | WorkResult):
            if not self._owner.link_admits(self, header, body_bytes):
                self.skip_body()
        elif body_bytes > MAX_OTHER_BODY_BYTES:
            self.close(f"it sent {body_bytes} bytes that are no frame")

    def on_message(self, header: LinkMessage, body: memoryview) -> None:
        if isinstance(header, Hello):
            self._greet(header)
        elif not self.greeted:
            self.close("it did not say who it is")
        elif isinstance(header, Ping):
            self._take_ping(header)
        elif isinstance(header, Probe):
            self._loop.call_soon(self._answer_probe)  # After the meter has seen its last bytes.
        elif isinstance(header, Probed):
            self._end_probe(header)
        else:
            self._owner.link_received(self, header, body)

    def on_closed(self, reason: str) -> None:
        self.error = reason
        self._owner.link_changed(self)

    def _wake_at(self, size_bytes: int) -> None:
        """Waking for each packet of a frame would cost more than decrypting it."""
        size_bytes = max(1, size_bytes)
        if size_bytes != self._wake_at_bytes and self.is_open:
            self._wake_at_bytes = size_bytes
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size_bytes)

    def _greet(self, hello: Hello) -> None:
        if self.greeted or (self.dialled and hello.node != self.peer):
            self.close(f"the node at its address is {hello.node}")
            return
        self.peer, self.features, self.greeted = hello.node, hello.features, True
        self._owner.link_changed(self)
        self._probe(time.monotonic())

    def _take_ping(self, ping: Ping) -> None:
        now_s, first, was_measured = time.monotonic(), self._last_ping is None, self.measured
        self._last_ping, self._last_ping_at_s = ping, now_s
        if ping.echo_s is not None:
            # The least ever seen, because the rest is queueing, which bandwidth accounts for.
            round_trip_s = max(now_s - ping.echo_s, 1e-5)
            self._round_trip_s = min(round_trip_s, self._round_trip_s or round_trip_s)
        floor = (self._estimate.bytes_per_s or 0) if now_s < self._distrust_until_s else 0
        if ping.bytes_per_s and ping.bytes_per_s > floor:
            self._estimate.update(now_s, ping.bytes_per_s)
        if first:
            self.ping()
        if self.measured and not was_measured:
            self._owner.link_changed(self)

    def _distrust(self, now_s: float) -> None:
        """A sender that stalls within a message makes the link look slower than it is."""
        self._distrust_until_s = now_s + bandwidth.WINDOW_S + PING_PERIOD_S

    def _probe(self, now_s: float) -> None:
        if self.probing and self.responsive and (size := self._estimate.start_probe(now_s)):
            self.send(Probe(), [bytes(size)])

    def _answer_probe(self) -> None:
        self.send(Probed(self._meter.bytes_per_s(time.monotonic())), first=True)

    def _end_probe(self, probed: Probed) -> None:
        now_s, was_measured = time.monotonic(), self.measured
        self._estimate.end_probe(now_s, probed.bytes_per_s)
        self._probe(now_s)
        if self.measured and not was_measured:
            self._owner.link_changed(self)
