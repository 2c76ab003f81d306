import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from placerd.demo.rig.relay import CATCH_UP_S, Relay
from tests.support.system import free_port

PAYLOAD = random.Random(0).randbytes(250_000)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def relay(server):
    with Relay(server.getsockname()[1], rate_mbps=1000) as running:
        yield running


@pytest.fixture
def ends(server, relay):
    with socket.create_connection(("127.0.0.1", relay.port), timeout=30) as near:
        far, _ = server.accept()
        with far:
            far.settimeout(30)
            yield near, far


def cross(sender, receiver):
    """What arrives, and how much had arrived by when."""
    received, progress = b"", []
    with ThreadPoolExecutor() as pool:
        started_s = time.monotonic()
        pool.submit(lambda: (sender.sendall(PAYLOAD), sender.shutdown(socket.SHUT_WR)))
        while piece := receiver.recv(1 << 20):
            received += piece
            progress.append((time.monotonic() - started_s, len(received)))
    return received, progress


def test_bytes_cross_unchanged_in_both_directions(relay, ends):
    near, far = ends
    assert cross(near, far)[0] == PAYLOAD
    assert cross(far, near)[0] == PAYLOAD
    assert relay.forwarded_bytes == len(PAYLOAD)


def test_no_byte_arrives_sooner_than_a_new_rate_allows(relay, ends):
    relay.rate_mbps = 8
    _, progress = cross(*ends)
    assert len(progress) > 5
    for elapsed_s, arrived_bytes in progress:
        assert arrived_bytes <= 1e6 * (elapsed_s + CATCH_UP_S)


def test_a_black_hole_holds_data_until_the_link_returns(relay, ends):
    near, far = ends
    relay.rate_mbps = 0
    near.sendall(b"late")
    far.settimeout(0.2)
    with pytest.raises(TimeoutError):
        far.recv(4)
    relay.rate_mbps = 10
    far.settimeout(30)
    assert far.recv(4) == b"late"


def test_dropped_connections_end_at_both_ends(relay, ends):
    relay.drop_connections()
    assert [end.recv(1) for end in ends] == [b"", b""]


def test_a_target_that_refuses_ends_the_connection():
    with (
        Relay(free_port(), rate_mbps=10) as relay,
        socket.create_connection(("127.0.0.1", relay.port), timeout=30) as near,
    ):
        assert near.recv(1) == b""
