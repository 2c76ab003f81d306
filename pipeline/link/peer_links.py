"""A worker's links: dialled to the nodes that it sends to, accepted from those that send to it."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from placerd.pipeline.link import tls
from placerd.pipeline.link.connection import accept_for_ever
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol.link_messages import Payload, Work, WorkResult
from placerd.pipeline.protocol.messages import WorkerSettings
from placerd.support.addresses import Address
from placerd.support.backoff import delays_s

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 4.0
FIRST_REDIAL_DELAY_S = 0.1
MAX_REDIAL_DELAY_S = 2.0
MAX_ACCEPTED_LINKS = 64
# Counted apart from the links. Beyond it, the host with the most of them loses its oldest.
MAX_HANDSHAKES = 32
REFUSAL_LOG_PERIOD_S = 60.0
KEY_RETIRED = "its key is no longer accepted"


class PeerLinks:
    def __init__(
        self,
        settings: WorkerSettings,
        *,
        on_change: Callable[[PeerLink], None],
        on_payload: Callable[[PeerLink, Payload, memoryview], None],
        admits: Callable[[PeerLink, Work | WorkResult, int], bool] = lambda *_: True,
    ) -> None:
        self.node = settings.node
        self.busy = False
        self.dialled: dict[str, PeerLink] = {}
        self.accepted: dict[str, PeerLink] = {}
        self._errors: dict[str, str] = {}
        self._settings = settings
        self._on_change = on_change
        self.link_received = on_payload
        self.link_admits = admits
        self._links: dict[PeerLink, str] = {}  # With the name of the identity that made each.
        self._diallers: dict[tuple[str, Address], asyncio.Task[None]] = {}
        self._handshakes: dict[asyncio.Task[None], str] = {}
        self._closed: dict[PeerLink, asyncio.Event] = {}
        self._probed: Collection[str] = ()
        self._refusal_logged_s = -REFUSAL_LOG_PERIOD_S
        self._keys: Sequence[bytes] = ()
        self._identities: list[tls.Identity] = []
        if settings.cluster_key:
            self.use_keys((settings.cluster_key,))

    async def listen(self) -> None:
        if self._keys and self._settings.link_fd is not None:
            await accept_for_ever(self._settings.link_fd, self._admit)

    def use_keys(self, keys: Sequence[bytes]) -> None:
        """The current key first. Links that were made with none of these keys are ended."""
        if keys == self._keys:
            return
        self._keys, aes = keys, tls.has_aes_instructions()
        self._identities = tls.make_identities(keys, self._settings.cluster_name, aes=aes)
        for link, name in list(self._links.items()):
            if not self._accepts(name):
                link.close(KEY_RETIRED)

    def connect(self, addresses: Mapping[str, Address], *, probed: Collection[str]) -> None:
        """Keep a link to each of these nodes, and to no others."""
        wanted = set(addresses.items()) if self._keys else set()
        for key in self._diallers.keys() - wanted:
            self._diallers.pop(key).cancel()
            self._errors.pop(key[0], None)
        for key in wanted - self._diallers.keys():
            self._diallers[key] = asyncio.create_task(self._keep_dialled(*key))
        self._probed = probed
        for name, link in self.dialled.items():
            link.probing = name in probed

    def reaches(self, node: str) -> bool:
        return node in self.dialled and self.dialled[node].responsive

    def link_errors(self) -> dict[str, str]:
        silent = [name for name, link in self.dialled.items() if not link.alive]
        return self._errors | dict.fromkeys(silent, "it fell silent")

    def set_busy(self, busy: bool) -> None:
        self.busy = busy
        for link in tuple(self._links):
            link.ping()

    def tick(self, now_s: float, *, stall_s: float) -> None:
        for link in tuple(self._links):
            if stall_s:
                link.excuse(stall_s)
            link.tick(now_s)

    def link_changed(self, link: PeerLink) -> None:
        by_name = self.dialled if link.dialled else self.accepted
        if not link.is_open:
            self._links.pop(link, None)
            if link in self._closed:
                self._closed[link].set()
            if by_name.get(link.peer) is link:
                del by_name[link.peer]
        elif link.greeted and by_name.get(link.peer) is not link:
            if link.peer in by_name:
                by_name[link.peer].close("it connected again")
            by_name[link.peer] = link
            if link.dialled:
                self._errors.pop(link.peer, None)
        if link.greeted:
            self._on_change(link)

    def _accepts(self, name: str) -> bool:
        return any(identity.name == name for identity in self._identities)

    async def _keep_dialled(self, name: str, address: Address) -> None:
        delays = delays_s(FIRST_REDIAL_DELAY_S, MAX_REDIAL_DELAY_S)
        while True:
            started_s = time.monotonic()
            try:
                reason = await self._hold_link(name, address)
            except OSError as error:
                reason = tls.explain(error)
            except UnicodeError:
                reason = "that is not a valid host name"
            self._note_error(name, f"{reason} ({address.host}, port {address.port})")
            if time.monotonic() - started_s > MAX_REDIAL_DELAY_S:
                delays = delays_s(FIRST_REDIAL_DELAY_S, MAX_REDIAL_DELAY_S)
            await asyncio.sleep(next(delays))

    async def _hold_link(self, name: str, address: Address) -> str | None:
        """Connect, and when the link ends, say why."""
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            connection = await self._connect(address)
        identity = connection.server_hostname or ""
        if not self._accepts(identity):
            connection.close()
            return KEY_RETIRED
        link = PeerLink(connection, self, dialled=name)
        link.probing = name in self._probed
        self._links[link] = identity
        self._closed[link] = asyncio.Event()
        try:
            await self._closed[link].wait()
        finally:
            del self._closed[link]
            link.close("it is no longer needed")
        return link.error

    async def _connect(self, address: Address) -> ssl.SSLSocket:
        *newer, oldest = self._identities
        for identity in newer:
            with contextlib.suppress(ssl.SSLCertVerificationError):
                return await _secure(await _dial(address), identity.client, identity.name)
        return await _secure(await _dial(address), oldest.client, oldest.name)

    def _note_error(self, name: str, error: str) -> None:
        if self._errors.get(name) != error:
            log.debug("no link to %s: %s", name, error)
        self._errors[name] = error

    def _admit(self, raw: socket.socket) -> None:
        hosts = {task: host for task, host in self._handshakes.items() if not task.done()}
        if len(hosts) >= MAX_HANDSHAKES:
            counts = Counter(hosts.values())
            evicted = max(hosts, key=lambda task: counts[hosts[task]])
            evicted.cancel()
            del hosts[evicted]
        host = _host_of(raw)
        self._handshakes = hosts | {asyncio.create_task(self._accept(raw, host)): host}

    async def _accept(self, raw: socket.socket, host: str) -> None:
        if sum(not link.dialled for link in self._links) >= MAX_ACCEPTED_LINKS:
            self._note_refusal(host, f"there are {MAX_ACCEPTED_LINKS} links already")
            raw.close()
            return
        identities = self._identities
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                # A node of 0.1.0 names no identity, and is taken to have the older key.
                connection = await _secure(raw, identities[-1].server, None)
        except OSError as error:
            self._note_refusal(host, tls.explain(error))
            return
        name = next(each.name for each in identities if each.server is connection.context)
        if self._accepts(name):
            self._links[PeerLink(connection, self)] = name
        else:
            connection.close()

    def _note_refusal(self, host: str, reason: str) -> None:
        if time.monotonic() - self._refusal_logged_s > REFUSAL_LOG_PERIOD_S:
            self._refusal_logged_s = time.monotonic()
            log.warning("refused a tensor link from %s: %s", host, reason)


def _host_of(connection: socket.socket) -> str:
    with contextlib.suppress(OSError):
        return str(connection.getpeername()[0])
    return "an unknown address"


async def _dial(address: Address) -> socket.socket:
    loop = asyncio.get_running_loop()
    failure = OSError("it has no address")
    found = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, _, _, _, target in found:
        with contextlib.ExitStack() as cleanup:
            raw = cleanup.enter_context(socket.socket(family))
            raw.setblocking(False)
            try:
                await loop.sock_connect(raw, target)
            except OSError as error:
                failure = error
            else:
                cleanup.pop_all()
                return raw
    raise failure


async def _secure(raw: socket.socket, context: ssl.SSLContext, asking: str | None) -> ssl.SSLSocket:
    """Shake hands here, not in asyncio's transport, which would copy every tensor twice more.

    The end that dialled is `asking` for an identity by its name.
    """
    with raw:
        connection = context.wrap_socket(
            raw, server_side=asking is None, server_hostname=asking, do_handshake_on_connect=False
        )
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(connection)
        while True:
            try:
                connection.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                await _ready(connection, to_read=isinstance(want, ssl.SSLWantReadError))
            else:
                cleanup.pop_all()
                return connection


async def _ready(connection: socket.socket, *, to_read: bool) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    (loop.add_reader if to_read else loop.add_writer)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if to_read else loop.remove_writer)(descriptor)
