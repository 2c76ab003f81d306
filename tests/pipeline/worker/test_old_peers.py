"""What a head sends to a peer, by the features that the peer has named."""

import io
import json
import socket

import msgspec
import numpy as np
import pytest
from PIL import Image

from placerd.core.plan import Route
from placerd.pipeline.link import tls
from placerd.pipeline.protocol import codecs, wire
from placerd.pipeline.protocol.link_messages import FEATURES, Hello, Ping
from placerd.pipeline.protocol.wire_arrays import PICTURE
from placerd.support.addresses import Address
from tests.support.hostile import RawClient
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for
from tests.support.workers import KEY, workers


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with workers() as start:
        head = start("head", model=tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx"))
        wait_for(lambda: head.profile)
        yield head


def names_sent(head, features, frame):
    """Plays a peer, which gets the frame again and again until one is routed to it."""
    context = tls.make_context(KEY, "default", server=True, aes=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, RawClient(head.socket_path) as client:
        addresses = {"peer": Address(*listener.getsockname())}
        head.order(leased=("peer",), addresses=addresses, routes=(Route.whole("peer", 4),))
        with context.wrap_socket(listener.accept()[0], server_side=True) as link:
            inbox, outbox = wire.Inbox(), wire.Outbox()
            outbox.put(msgspec.json.encode(Hello("peer", features)))
            while json.loads((message := inbox.read(link)).header)["type"] != "work":
                outbox.put(msgspec.json.encode(Ping(0)))
                outbox.write(link)
                client.submit(frame)
    return set(codecs.decode(message.body, wire.MAX_BODY_BYTES))


@pytest.mark.parametrize(
    ("features", "dtype", "sent"),
    [((), np.uint8, PICTURE), ((), np.float32, "input"), (FEATURES, np.float32, PICTURE)],
)
def test_the_head_prepares_only_what_its_peer_would_get_wrong(head, features, dtype, sent):
    file = io.BytesIO()
    Image.fromarray(np.ones((32, 32), dtype)).save(file, "TIFF")
    frame = {PICTURE: np.frombuffer(file.getvalue(), np.uint8)}
    assert names_sent(head, features, frame) == {sent}
