import socket
import stat

import pytest

from placerd.core.errors import PlacerdError
from placerd.daemon.sockets import listen_for_peers, listen_locally, reachable_address
from placerd.pipeline.messages import Address


@pytest.mark.parametrize(
    ("listening", "towards_broker", "advertised"),
    [
        ("0.0.0.0", "192.0.2.7", "192.0.2.7"),
        ("::", "2001:db8::7", "2001:db8::7"),
        ("::", "192.0.2.7", "192.0.2.7"),
        ("192.0.2.9", "192.0.2.7", "192.0.2.9"),
    ],
)
def test_the_way_to_the_broker_is_advertised(listening, towards_broker, advertised):
    assert reachable_address(Address(listening, 9), towards_broker) == Address(advertised, 9)


def test_an_ipv4_listener_never_advertises_ipv6():
    assert ":" not in reachable_address(Address("0.0.0.0", 9), "2001:db8::7").host


def test_a_port_in_use_names_the_key():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(PlacerdError, match=r"cluster\.listen"),
    ):
        listen_for_peers(Address(*taken.getsockname()))


def test_a_local_socket_replaces_a_dead_one_but_not_a_live_one(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with listen_locally(path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        with pytest.raises(PlacerdError, match="another placerd"), listen_locally(path):
            pass
        assert path.exists()
    assert not path.exists()
