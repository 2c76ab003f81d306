import socket
import stat

import pytest

from placerd.core.errors import PlacerdError
from placerd.support.addresses import Address, listen_for_peers, listen_locally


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
