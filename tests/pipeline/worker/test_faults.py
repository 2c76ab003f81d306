"""Real worker processes, while peers die, freeze, refuse or are cut off."""

import contextlib
import json
import socket
import ssl

import msgspec
import pytest
from msgspec.structs import replace

from placerd.core.plan import Route, Stage
from placerd.demo.rig.relay import Relay
from placerd.pipeline.link import peer_links, tls
from placerd.pipeline.protocol import wire
from placerd.pipeline.protocol.link_messages import Hello, Ping
from placerd.support.addresses import Address
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, tiny_cnn, whole_model
from tests.support.waiting import wait_for
from tests.support.workers import KEY, follow, lease, workers

BLOCKS = 4
CUT = Route.cut("head", "a", 2, BLOCKS)
THREE_NODES = Route((Stage("head", 0, 1), Stage("a", 1, 2), Stage("b", 2, BLOCKS)))


class Bench:
    """A head and two peers, with relays from the head to `a` and from `a` to `b`."""

    def __init__(self, start, model, stack):
        self.start = start
        self.head, self.a, self.b = start("head", model=model), start("a"), start("b")
        self.to_a, self.a_to_b = (
            stack.enter_context(Relay(peer.address.port, rate_mbps=500))
            for peer in (self.a, self.b)
        )
        lease(self.head, self.a, self.b, via={"a": Address("127.0.0.1", self.to_a.port)})
        self.a.order(addresses={"b": Address("127.0.0.1", self.a_to_b.port)})
        self._model = model

    def follow(self, *routes):
        return follow(self.head, [self.a, self.b], *routes)

    def load(self):
        return Load(self.head.socket_path, self._model)

    def wait_until_used(self, node):
        since = self.head.settle()
        wait_for(lambda: self.head.frames_on(node, since), what=f"frames on {node}")

    def wait_until_home(self):
        since = self.head.settle()
        wait_for(lambda: any(s.end - s.start == BLOCKS for s in self.head.traffic(since).stages))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")


@pytest.fixture(scope="module")
def bench(model):
    with workers() as start, contextlib.ExitStack() as stack:
        bench = Bench(start, model, stack)
        yield bench
        assert {*bench.head.exits, *bench.a.exits, *bench.b.exits} <= {-9}


@contextlib.contextmanager
def slowed(relay, rate_mbps):
    before, relay.rate_mbps = relay.rate_mbps, rate_mbps
    try:
        yield
    finally:
        relay.rate_mbps = before


@contextlib.contextmanager
def ordered(rig, **changes):
    before = rig.orders
    rig.order(**changes)
    try:
        yield
    finally:
        rig.order(**{name: getattr(before, name) for name in changes})


FAULTS = {
    "the last peer freezes": lambda bench: bench.b.frozen(),
    "the head's link is a black hole": lambda bench: slowed(bench.to_a, 0),
    "the link between peers is a black hole": lambda bench: slowed(bench.a_to_b, 0),
    "a peer is too hot": lambda bench: ordered(bench.b, shedding=True),
    "a peer's lease ends": lambda bench: ordered(bench.a, services=()),
    "a peer serves another head": lambda bench: ordered(
        bench.a, services=(replace(bench.a.orders.services[0], head="other"),)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_frames_run_at_home_during_a_fault_and_on_the_route_again_after_it(bench, fault):
    since = bench.follow(THREE_NODES)
    with bench.load() as load:
        bench.wait_until_used("b")
        with FAULTS[fault](bench):
            bench.wait_until_home()
            load.wait_for_more()
        bench.wait_until_used("b")
    assert sum(report.rerun_frames for report in bench.head.own_reports(since))


def test_a_killed_peers_frames_take_the_other_route_and_its_model_is_not_sent_again(bench):
    routes = [Route((Stage(node, 0, BLOCKS),), 0.5) for node in "ab"]
    [stored] = (bench.a.state_dir / "models").iterdir()
    inode = stored.stat().st_ino
    since = bench.follow(*routes)
    with bench.load() as load:
        bench.wait_until_used("a")
        bench.a.child.kill()
        wait_for(lambda: bench.a.exits)
        load.wait_for_more()
        bench.wait_until_used("a")
    assert stored.stat().st_ino == inode
    assert bench.head.frames_on("b", since) > bench.head.frames_on("head", since)


def test_results_for_a_killed_head_never_answer_its_successors_frames(bench):
    bench.follow(CUT)
    with bench.load():
        bench.wait_until_used("a")
        bench.head.child.kill()
        wait_for(lambda: bench.head.exits)
        bench.wait_until_used("a")


def test_a_frozen_peer_is_reported_until_it_thaws(bench):
    with bench.b.frozen():
        wait_for(lambda: "b" in bench.head.report.link_errors)
        assert not bench.head.link_to("b")
    wait_for(lambda: bench.head.link_to("b") and "b" not in bench.head.report.link_errors)


def test_a_frame_that_takes_longer_than_the_keep_alive_is_not_taken_for_a_death(bench, model):
    since = bench.follow(Route.whole("a", BLOCKS))
    with slowed(bench.to_a, 0.03), bench.head.client() as client:  # 12 kB in over 3 s.
        assert_same_outputs(client.infer(random_frame()), whole_model(model)(random_frame()))
    bench.head.settle()
    assert bench.head.frames_on("a", since) == 1


def test_frames_leave_a_collapsed_link_once_the_plan_has(bench):
    def frames_are_stuck():
        latest = bench.head.own_reports(since)[-3:]
        under_way = [r.queue_depths["under_way"] for r in latest if not r.traffic.delivered_frames]
        return len(under_way) == 3 and all(under_way)

    bench.follow(Route.cut("head", "a", 1, BLOCKS))
    with bench.load() as load:
        bench.wait_until_used("a")
        since = bench.head.settle()
        with slowed(bench.to_a, 0.02):  # Alive, but nearly half a minute for each frame.
            wait_for(frames_are_stuck)
            bench.head.order(routes=(Route.whole("head", BLOCKS),))
            load.wait_for_more(300)
            wait_for(lambda: any(report.rerun_frames for report in bench.head.own_reports(since)))
    wait_for(lambda: bench.head.link_to("a"))


def test_a_peer_with_another_key_is_named_and_gets_nothing(bench):
    stranger = bench.start("stranger", key=b"x" * 32)
    stranger.order(services=(bench.head.service(),))
    orders = bench.head.orders
    addresses = orders.addresses | {"stranger": stranger.address, "c": bench.b.address}
    with ordered(bench.head, leased=tuple(addresses), addresses=addresses):
        errors = lambda name: bench.head.report.link_errors.get(name, "")  # noqa: E731
        wait_for(lambda: "different cluster key" in errors("stranger"))
        wait_for(lambda: "the node at its address is b" in errors("c"))
    assert not list(stranger.state_dir.rglob("*.model"))


def test_a_peer_of_another_protocol_version_is_named(bench):
    context = tls.make_context(KEY, "default", server=True, aes=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = bench.head.orders.addresses | {"future": Address(*listener.getsockname())}
        with (
            ordered(bench.head, addresses=addresses),
            context.wrap_socket(listener.accept()[0], server_side=True) as connection,
        ):
            connection.sendall(wire.PREFIX.pack(wire.MAGIC, 2, 2, 0))
            wait_for(lambda: "version 2" in bench.head.report.link_errors.get("future", ""))


def test_a_peer_that_said_it_is_loading_keeps_its_link_through_a_silence(bench):
    context = tls.make_context(KEY, "default", server=True, aes=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = bench.head.orders.addresses | {"loading": Address(*listener.getsockname())}
        with (
            ordered(bench.head, addresses=addresses),
            context.wrap_socket(listener.accept()[0], server_side=True) as connection,
        ):
            inbox, outbox = wire.Inbox(), wire.Outbox()
            _, ping = (json.loads(inbox.read(connection).header) for _ in range(2))
            for message in (Hello("loading"), Ping(0, ping["sent_s"], busy=True, bytes_per_s=1e6)):
                outbox.put(msgspec.json.encode(message))
            outbox.write(connection)
            wait_for(lambda: bench.head.link_to("loading"))
            with bench.b.frozen():  # Silent for less long, but with no excuse.
                wait_for(lambda: not bench.head.link_to("b"))
                assert bench.head.link_to("loading")
    wait_for(lambda: bench.head.link_to("b"))


def is_hung_up_on(connection):
    connection.settimeout(30)
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while connection.recv(1 << 16):
            pass
    return True


def test_idle_connections_from_one_host_do_not_crowd_out_anothers_handshake(bench):
    address = (bench.b.address.host, bench.b.address.port)
    context = tls.make_context(KEY, "default", server=False, aes=False)
    with socket.create_connection(address) as member, contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(address, source_address=("127.0.0.2", 0)))
            for _ in range(peer_links.MAX_HANDSHAKES)
        ]
        assert is_hung_up_on(idle[0])
        assert stack.enter_context(context.wrap_socket(member)).recv(4) == wire.MAGIC


def test_idle_and_garbled_connections_do_not_disturb_a_peer(bench):
    address = (bench.b.address.host, bench.b.address.port)
    context = tls.make_context(KEY, "default", server=False, aes=False)
    garbage = [
        wire.PREFIX.pack(wire.MAGIC, wire.VERSION, 2, wire.MAX_BODY_BYTES + 1),
        wire.PREFIX.pack(wire.MAGIC, wire.VERSION, 2, 0) + b"\xff{",
        wire.PREFIX.pack(wire.MAGIC, wire.VERSION, 16, 0) + b'{"type":"probe"}',
    ]
    bench.follow(Route.whole("b", BLOCKS))
    with bench.load(), contextlib.ExitStack() as stack:
        connect = lambda: stack.enter_context(socket.create_connection(address))  # noqa: E731
        idle = [connect() for _ in range(peer_links.MAX_HANDSHAKES + 5)]
        assert is_hung_up_on(idle[0])
        for text in garbage:
            member = stack.enter_context(context.wrap_socket(connect()))
            member.sendall(text)
            assert is_hung_up_on(member)
        bench.wait_until_used("b")


def test_a_model_transfer_resumes_after_a_lost_link_while_frames_run_at_home(tmp_path):
    model = tiny_cnn(tmp_path / "wide.onnx", classes=40_000)
    size_bytes = model.stat().st_size
    with workers() as start:
        head, peer, small = (
            start("head", model=model),
            start("peer"),
            start("small", model_cache_bytes=1000),
        )
        service = head.service()
        with (
            Relay(peer.address.port, rate_mbps=10) as relay,
            Load(head.socket_path, model) as load,
        ):
            addresses = {"peer": Address("127.0.0.1", relay.port), "small": small.address}
            head.order(leased=tuple(addresses), addresses=addresses)
            peer.order(services=(service,))
            small.order(services=(service,))
            wait_for(lambda: relay.forwarded_bytes > 0.7 * size_bytes)
            relay.drop_connections()
            load.wait_for_more()
            wait_for(lambda: peer.served and peer.served.timing)
            assert relay.forwarded_bytes < 1.5 * size_bytes
        wait_for(lambda: small.served and "model_cache_mb" in str(small.served.error))
